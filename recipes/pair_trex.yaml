extends: [c100_trex, parts/pair.yaml]
