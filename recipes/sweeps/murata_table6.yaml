# Table 6 of Murata et al.'s supplement: do SE blocks cost stability? Read AA_old.
# These runs are among those of murata_table5, under the same names.
recipes: [c100_il, c100_ucir, c100_podnet, c100_bsce]
seeds: [0, 1, 2]
grid:
  scenario.increment: [10, 5]
groups:
  - {}
  - set: {model.gates: se}
