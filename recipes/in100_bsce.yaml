extends: parts/in100_incremental.yaml
method: {name: bsce}
