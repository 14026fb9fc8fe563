extends: [c100_ranpac, parts/inr.yaml]
views: {test: {center_fraction: 0.875}}
train: {batch_size: 24, lr: 0.05, weight_decay: 5e-3}
