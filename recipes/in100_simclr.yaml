extends: [c100_simclr, parts/in100_representation.yaml]
