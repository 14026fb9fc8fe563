# ImageNet-R in 10 tasks. The root is PILOT's split, as folders `train` and `test`; another split does not compare.
data: {root: data/imagenet-r}
scenario: {increment: 20}
