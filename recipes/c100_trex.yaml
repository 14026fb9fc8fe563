extends: c100_slmlp
method: {name: trex, lambdas: {pfr: 3}}
