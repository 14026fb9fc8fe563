# PyCIL's CIFAR-100 protocol: 10 tasks of 10 classes. For 50 + 5 x 10, set scenario.base=50.
data:
  root: cifar100
  image_size: 32
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
scenario: {increment: 10, order: seed1993}
memory: {total: 2000, round_down: true, selection: distinct_herding}
model: {backbone: resnet32, head_init: pycil}
views:
  weak: {crop: pad, padding: 4, flip: 0.5, jitter: 1, brightness: 0.24705882352941178}  # 63/255
train:
  batch_size: 128
  lr: 0.1
  schedule: step
  epochs: 170
  milestones: [0.353, 0.588, 0.824]  # epochs 60, 100 and 140
  weight_decay: 2e-4
  first_task_length: 1.176  # 200 epochs
  first_milestones: [0.3, 0.6, 0.85]  # epochs 60, 120 and 170
  first_weight_decay: 5e-4
