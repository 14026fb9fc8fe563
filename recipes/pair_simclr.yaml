extends: [c100_simclr, parts/pair.yaml]
