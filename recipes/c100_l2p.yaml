extends: parts/pretrained.yaml
method: {name: l2p}
train: {epochs: 5, batch_size: 16, optimizer: adam, lr: 0.001875, schedule: step}
