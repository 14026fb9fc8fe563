extends: parts/c100_incremental.yaml
method: {name: icarl}
train: {epochs: 70, first_lr: null, lr: 2, schedule: step, milestones: [0.7, 0.9], step_factor: 0.2, weight_decay: 2e-5}
