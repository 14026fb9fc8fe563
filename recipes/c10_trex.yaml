extends: [c100_trex, parts/c10_representation.yaml]
