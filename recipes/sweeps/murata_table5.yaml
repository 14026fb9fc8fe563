# Table 5 of Murata et al.'s supplement: do ordinary SE blocks or the strong view explain the framework's gain? Read AIA.
recipes: [c100_il, c100_ucir, c100_podnet, c100_bsce]
seeds: [0, 1, 2]
grid:
  scenario.increment: [10, 5]
groups:
  - {}
  - set: {model.gates: se}
  - set: {method.view: strong}
  - set: {model.gates: se, method.view: strong}
  - recipes: [c100_il_ours, c100_ucir_ours, c100_podnet_ours, c100_bsce_ours]
