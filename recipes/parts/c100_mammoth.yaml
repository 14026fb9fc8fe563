# Mammoth's CIFAR-100 protocol, where it differs from CIFAR-10's: 10 tasks of 10 classes.
extends: c10_mammoth.yaml
data:
  root: cifar100
  mean: [0.5071, 0.4867, 0.4408]
  std: [0.2675, 0.2565, 0.2761]
scenario: {increment: 10}
train: {milestones: [0.7, 0.9]}  # epochs 35 and 45
