extends: [c100_sl, parts/pair.yaml]
