# What FeTrIL's and FOSTER's authors add on CIFAR.
views:
  weak: {policy: cifar10, policy_fill: 128, cutout: 16}
