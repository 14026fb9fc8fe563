extends: c100_barlow
method: {name: byol}
train: {optimizer: lars, lr: 1.0, weight_decay: 1e-5}
