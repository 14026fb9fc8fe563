extends: [in100_simclr, parts/domainnet.yaml]
views:
  first: {blur: 0.5}
train: {optimizer: lars, lr: 0.4, weight_decay: 1e-4}
evaluation:
  linear_probe: {lr: 1}
