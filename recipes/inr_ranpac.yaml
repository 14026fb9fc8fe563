extends: [c100_ranpac, parts/inr.yaml]
train: {batch_size: 24, lr: 0.05, weight_decay: 5e-3}
