extends: [parts/c100_incremental.yaml, parts/ucir.yaml]
method: {flat: 7.5, ranking: 2, margin: 0.7}
