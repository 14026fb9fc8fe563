extends: [c100_slmlp, parts/c10_representation.yaml]
