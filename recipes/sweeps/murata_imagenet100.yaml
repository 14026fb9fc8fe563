# PODNet on ImageNet-100, without and with the framework, in 5 and 10 phases. Read AIA.
recipes: [in100_podnet, in100_podnet_ours]
seeds: [0, 1, 2]
grid:
  scenario.increment: [10, 5]
