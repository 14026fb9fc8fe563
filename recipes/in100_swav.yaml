extends: [c100_swav, parts/in100_representation.yaml]
method: {queue_from_epoch: 100, frozen_epochs: 5}
views:
  first: {blur: 0.5}
train: {epochs: 400, lr: 0.8, lars_vectors: false}
