extends: parts/c100_pycil.yaml
method: {name: ewc}
train:
  epochs: 180
  milestones: [0.389, 0.667, 0.833]  # epochs 70, 120 and 150
  first_task_length: 1.111  # 200 epochs
