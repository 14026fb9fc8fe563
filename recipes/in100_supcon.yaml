extends: [c100_supcon, parts/in100_representation.yaml]
