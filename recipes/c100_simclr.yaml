extends: parts/c100_representation.yaml
method: {name: simclr, lambdas: {pfr: 3}}
views:
  first: {min_area: 0.08, jitter: 0.8, brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.2, grayscale: 0.2}
train: {epochs: 500, batch_size: 256, lr: 0.4, weight_decay: 1e-5}
