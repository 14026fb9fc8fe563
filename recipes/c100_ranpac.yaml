extends: parts/pretrained.yaml
method: {name: ranpac}
train: {epochs: 20, batch_size: 48, lr: 0.01, weight_decay: 5e-4}
