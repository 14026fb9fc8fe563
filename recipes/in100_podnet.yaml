# PODNet's own settings.
extends: [parts/in100_incremental.yaml, parts/podnet.yaml]
model: {stem: podnet}
method: {flat: 10, spatial: 8, balance_lr: 0.01}
train: {batch_size: 64, first_lr: null, lr: 0.05, weight_decay: 5e-4}
