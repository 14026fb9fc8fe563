# B.2 of Marczak et al.'s supplement: nearest-mean accuracy on CIFAR-10 after a second data set, with the old class
# means and with new ones. Read `nmc` in each task's results. These runs are among those of marczak_b5.
recipes: [pair_sl, pair_slmlp, pair_barlow]
seeds: [5, 6, 7]
grid:
  data.root: [[cifar10, cifar100], [cifar10, svhn]]
