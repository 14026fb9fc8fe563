extends: [c100_barlow, parts/c10_representation.yaml]
