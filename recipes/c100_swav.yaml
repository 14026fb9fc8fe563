extends: c100_simclr
method: {name: swav}
train: {optimizer: lars, lars_vectors: true, lr: 0.6, final_lr: 6e-4, weight_decay: 1e-6}
