extends: [c100_ranpac, parts/cub.yaml]
views: {test: {center_fraction: 0.875}}
