extends: [parts/c100_incremental.yaml, parts/podnet.yaml]
method: {flat: 2.5, spatial: 2, balance_lr: 0.05}
