# From C100/5 to two whole data sets. For another pair, set data.root=[svhn,cifar10].
data: {root: [cifar10, cifar100]}
scenario: {test_per_class: 1000}
