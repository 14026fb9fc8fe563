extends: parts/pretrained.yaml
method: {name: slca}
data: {mean: [0.5071, 0.4867, 0.4408], std: [0.2675, 0.2565, 0.2761]}
views:
  weak: {min_area: 0.08, interpolation: bicubic, jitter: 1, brightness: 0.24706}
train: {epochs: 20, batch_size: 128, lr: 0.01, weight_decay: 5e-4, schedule: step, milestones: [0.9]}
