extends: [c100_ease, parts/cub.yaml]
train: {batch_size: 32, lr: 0.008}
