extends: parts/pretrained.yaml
method: {name: inflora}
scenario: {order: natural}
views:
  weak: {min_area: 0.08}
  test: {center_fraction: 1, interpolation: bilinear}
train: {epochs: 20, batch_size: 128, optimizer: adam, lr: 0.0005, schedule: quarter_cosine}
