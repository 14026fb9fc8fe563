extends: [c100_coda, parts/cub.yaml]
views: {test: {center_fraction: 0.875, interpolation: bicubic}}
method: {components: 5}
