extends: [c100_ranpac, parts/cub.yaml]
