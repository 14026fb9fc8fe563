extends: [c100_aper, parts/cub.yaml]
