# CUB-200 in 20 tasks. The root is PILOT's split, as folders `train` and `test`; another split does not compare.
data: {root: data/cub}
scenario: {increment: 10}
