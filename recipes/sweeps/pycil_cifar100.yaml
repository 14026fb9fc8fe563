# PyCIL's CIFAR-100 table, B0-Inc10 and B50-Inc10. Read AIA and the last accuracy; docs/baselines.md has the published ones.
recipes: [c100b0_replay, c100b0_lwf, c100b0_ewc, c100b0_bic, c100b0_wa, c100b0_der, c100b0_memo, c100b0_foster,
          c100b0_fetril]
seeds: [0, 1, 2]
grid:
  scenario.base: [10, 50]
