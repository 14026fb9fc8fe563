extends: c100_slmlp
scenario: {increment: 5}
method: {lambdas: {pfr: 10}}
