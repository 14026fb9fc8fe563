extends: [c100_l2p, parts/cub.yaml]
