extends: [c100_slmlp, parts/pair.yaml]
