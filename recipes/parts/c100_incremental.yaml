# Murata et al.'s CIFAR-100 protocol, in five phases. For ten, set scenario.increment=5.
data:
  root: cifar100
  image_size: 32
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
scenario: {base: 50, increment: 10, order: seed1993}
memory: {per_class: 20}
views:
  weak: {crop: pad, padding: 4, flip: 0.5}
  strong: {crop: resized, min_area: 0.2, flip: 0.5, grayscale: 0.2,
           jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1}
train: {epochs: 160, batch_size: 128, first_lr: 0.1, lr: 0.02, weight_decay: 5e-4}
