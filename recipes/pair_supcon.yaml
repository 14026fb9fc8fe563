extends: [c100_supcon, parts/pair.yaml]
