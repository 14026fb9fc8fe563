extends: [parts/c100_pycil.yaml, parts/autoaugment.yaml]
method: {name: fetril}
train:
  epochs: 50  # of the head, in each later task
  lr: 0.05
  first_task_length: 4
  first_lr: 0.1
  schedule: cosine
  milestones: []
  first_milestones: null
  weight_decay: 5e-4
  first_weight_decay: null
