extends: parts/c100_pycil.yaml
method: {name: bic}
train: {first_task_length: 1, first_milestones: null, first_weight_decay: null}
