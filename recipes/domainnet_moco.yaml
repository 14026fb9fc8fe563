extends: [in100_moco, parts/domainnet.yaml]
evaluation:
  linear_probe: {lr: 3}
