extends: parts/pretrained.yaml
method: {name: ranpac}
# RanPAC's authors do not crop CIFAR's test view.
views: {test: {center_fraction: 1}}
train: {epochs: 20, batch_size: 48, lr: 0.01, weight_decay: 5e-4}
