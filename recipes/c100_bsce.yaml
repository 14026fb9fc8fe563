extends: parts/c100_incremental.yaml
method: {name: bsce}
