extends: c100_trex
scenario: {increment: 5}
method: {lambdas: {pfr: 10}}
