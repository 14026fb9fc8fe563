# Marczak et al.'s C100/5. Their seeds are 5, 6 and 7, and the seed also orders the classes.
seed: 5
data:
  root: cifar100
  image_size: 32
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.247, 0.243, 0.261]
scenario: {increment: 20, order: seed}
model: {stem: cifar_padded}
views:
  first: {crop: resized, interpolation: bicubic, flip: 0.5}
  probe: {crop: pad, padding: 4, flip: 0.5}
train: {last_batch: drop, warmup_epochs: 10, warmup_lr: 0.003, weight_decay: 1e-4}
