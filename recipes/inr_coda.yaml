extends: [c100_coda, parts/inr.yaml]
views: {test: {center_fraction: 0.875, interpolation: bicubic}}
train: {epochs: 50}
