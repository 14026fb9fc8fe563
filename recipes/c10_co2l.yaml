extends: parts/c100_incremental.yaml
data: {root: cifar10, mean: [0.4914, 0.4822, 0.4465], std: [0.247, 0.243, 0.261]}
scenario: {base: 2, increment: 2, order: natural}
memory: {total: 200, selection: random}
method:
  name: co2l
  view: strong
  temperature: 0.5
  student_temperature: 0.2
  teacher_temperature: 0.01
  classifier: {epochs: 100, batch_size: 256, lr: 1, schedule: step, milestones: [0.6, 0.75, 0.9], step_factor: 0.2}
train:
  epochs: 100
  first_task_length: 5
  batch_size: 512
  first_lr: null
  lr: 0.5
  final_lr: 5e-4
  warmup_epochs: 10
  warmup_lr: 0.01
  weight_decay: 1e-4
  keep_momentum: true
