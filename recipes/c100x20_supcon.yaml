extends: c100_supcon
scenario: {increment: 5}
method: {lambdas: {pfr: 25}}
