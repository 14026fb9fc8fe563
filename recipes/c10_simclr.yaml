extends: [c100_simclr, parts/c10_representation.yaml]
