extends: parts/c100_representation.yaml
method: {name: barlow}
views:
  first: {crop: resized, interpolation: bicubic, flip: 0.5, min_area: 0.08, grayscale: 0.2,
          jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
  second: {solarize: 0.2}
train: {epochs: 500, batch_size: 256, lr: 0.3}
