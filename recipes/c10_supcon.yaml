extends: [c100_supcon, parts/c10_representation.yaml]
method: {lambdas: {pfr: 3}}
