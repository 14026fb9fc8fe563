# From C100/5 to C10/5.
data: {root: cifar10}
scenario: {increment: 2}
