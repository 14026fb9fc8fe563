extends: [c100_barlow, parts/in100_representation.yaml]
views:
  first: {blur: 1}
  second: {blur: 0.1}
train: {batch_size: 128, lr: 0.2}
