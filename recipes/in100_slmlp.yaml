extends: [c100_slmlp, parts/in100_representation.yaml]
method: {lambdas: {pfr: 1}}
