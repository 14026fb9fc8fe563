extends: [in100_barlow, parts/domainnet.yaml]
train: {optimizer: lars, lr: 0.4}
evaluation:
  linear_probe: {lr: 0.1}
