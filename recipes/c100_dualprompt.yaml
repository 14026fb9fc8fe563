extends: parts/pretrained.yaml
method: {name: dualprompt}
train: {epochs: 5, batch_size: 24, optimizer: adam, lr: 0.001, schedule: step}
