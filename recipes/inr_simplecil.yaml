extends: [c100_simplecil, parts/inr.yaml]
