extends: parts/c100_pycil.yaml
method: {name: lwf}
train:
  epochs: 250
  milestones: [0.24, 0.48, 0.72, 0.88]  # epochs 60, 120, 180 and 220
  first_task_length: 0.8  # 200 epochs
  first_milestones: [0.3, 0.6, 0.8]  # epochs 60, 120 and 160
