extends: parts/pretrained.yaml
method: {name: fecam}
views: {test: {center_fraction: 1, interpolation: bilinear}}
