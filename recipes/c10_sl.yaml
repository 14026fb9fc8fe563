extends: [c100_sl, parts/c10_representation.yaml]
method: {lambdas: {pfr: 1}}
