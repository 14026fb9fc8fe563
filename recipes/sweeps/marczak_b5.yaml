# B.5 of Marczak et al.'s supplement: each ordered pair of whole data sets. Read the accuracy matrix's last row.
recipes: [pair_sl, pair_slmlp, pair_barlow]
seeds: [5, 6, 7]
grid:
  data.root:
    - [cifar10, cifar100]
    - [cifar100, cifar10]
    - [cifar10, svhn]
    - [svhn, cifar10]
    - [cifar100, svhn]
    - [svhn, cifar100]
