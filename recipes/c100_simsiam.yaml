extends: parts/c100_representation.yaml
method: {name: simsiam}
views:
  first: {min_area: 0.2, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, grayscale: 0.2}
train: {epochs: 500, batch_size: 256, lr: 0.5, weight_decay: 1e-5}
