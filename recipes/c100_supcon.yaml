extends: c100_simclr
method: {name: supcon, lambdas: {pfr: 10}}
