extends: [c100_simplecil, parts/cub.yaml]
