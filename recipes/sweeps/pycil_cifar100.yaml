# PyCIL's CIFAR-100 table, B0-Inc10 and B50-Inc10. The report sets the published figures beside it.
seeds: [0, 1, 2]
groups:
  - recipes: [c100b0_replay, c100b0_lwf, c100b0_ewc, c100b0_bic, c100b0_wa, c100b0_der, c100b0_memo, c100b0_foster,
              c100b0_fetril]
    grid: {scenario.base: [null, 50]}
  - recipes: [c100b0_foster_aa]
  - recipes: [c100b0_foster_aa]
    set: {scenario.base: 50, memory.per_class: 20, method.boosting_beta: 0.94, method.boosting_beta_fall: 0}
  - recipes: [c100b0_fetril]
    set: {scenario.base: 50, method.classifier: svm}
