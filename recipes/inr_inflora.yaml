extends: [c100_inflora, parts/inr.yaml]
views: {test: {center_fraction: 0.875, interpolation: bicubic}}
method: {energy: 0.98}
train: {epochs: 50}
