extends: [c100_sl, parts/in100_representation.yaml]
method: {lambdas: {pfr: 15}}
