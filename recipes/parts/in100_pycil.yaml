# From PyCIL's CIFAR-100 protocol to its ImageNet-100 one. The schedules stay the same.
data:
  root: shards/in100_ucir
  classes: in100_ucir
  image_size: 224
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
model: {backbone: resnet18, stem: imagenet}
views:
  weak: {crop: resized, min_area: 0.08, jitter: 0, policy: none, cutout: 0}
  test: {center_fraction: 0.875}
