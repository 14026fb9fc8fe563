extends: [c100_trex, parts/in100_representation.yaml]
method: {lambdas: {pfr: 1}}
