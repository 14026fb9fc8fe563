extends: c100_simclr
scenario: {increment: 5}
method: {lambdas: {pfr: 15}}
