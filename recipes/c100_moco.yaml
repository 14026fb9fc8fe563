# CaSSLe has no CIFAR script for MoCo. These are its ImageNet-100 settings, with 500 epochs and no blur.
extends: c100_simclr
method: {name: moco}
views:
  first: {brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1}
train: {warmup_epochs: 0, weight_decay: 1e-4}
