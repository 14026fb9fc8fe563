extends: [c100_fecam, parts/cub.yaml]
