extends: [c100_inflora, parts/cub.yaml]
views: {test: {center_fraction: 0.875, interpolation: bicubic}}
