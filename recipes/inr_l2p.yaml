extends: [c100_l2p, parts/inr.yaml]
train: {epochs: 10, batch_size: 32}
