# From C100/5 to IN100/5.
data:
  root: shards/in100_cmc
  classes: in100_cmc
  image_size: 224
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
model: {stem: imagenet}
views:
  probe: {crop: resized}
  test: {center_fraction: 0.875}
