extends: parts/c100_pycil.yaml
method: {name: foster}
train: {schedule: cosine, milestones: [], first_milestones: null, weight_decay: 5e-4, first_weight_decay: null}
