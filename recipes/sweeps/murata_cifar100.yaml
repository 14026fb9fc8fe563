# Murata et al.'s CIFAR-100 table: four baselines, without and with the framework, in 5 and 10 phases. Read AIA.
recipes: [c100_il, c100_il_ours, c100_ucir, c100_ucir_ours, c100_podnet, c100_podnet_ours, c100_bsce, c100_bsce_ours]
seeds: [0, 1, 2]
grid:
  scenario.increment: [10, 5]
