extends: [c100_ease, parts/inr.yaml]
train: {batch_size: 16, lr: 0.05, weight_decay: 5e-3}
