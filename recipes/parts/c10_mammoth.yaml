# Mammoth's CIFAR-10 protocol: 5 tasks of 2 classes, with plain SGD at a constant rate.
data:
  root: cifar10
  image_size: 32
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.247, 0.2435, 0.2615]
scenario: {increment: 2, order: natural}
memory: {total: 500}
views:
  weak: {crop: pad, padding: 4, flip: 0.5}
train: {epochs: 50, batch_size: 32, lr: 0.03, momentum: 0, schedule: step}
