extends: parts/in100_incremental.yaml
method: {name: il}
train: {lr: 0.002}
