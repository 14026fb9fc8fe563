extends: parts/pretrained.yaml
method: {name: ease}
train: {epochs: 20, batch_size: 48, lr: 0.025, weight_decay: 5e-4}
