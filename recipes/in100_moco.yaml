extends: [c100_moco, parts/in100_representation.yaml]
views:
  first: {blur: 0.5}
train: {epochs: 400}
