# Murata et al.'s ImageNet-100 protocol, where it differs from CIFAR-100's.
extends: c100_incremental.yaml
data:
  root: shards/in100
  classes: in100_podnet
  image_size: 224
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
model: {stem: imagenet}
views:
  weak: {crop: resized, min_area: 0.08, jitter: 1, brightness: 0.24705882352941178}  # 63/255
  strong: {blur: 0.5}
  test: {center_fraction: 0.875}
train: {epochs: 90, weight_decay: 1e-4}
