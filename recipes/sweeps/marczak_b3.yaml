# B.3 of Marczak et al.'s supplement: k-NN accuracy over 20 tasks, by the epochs in each.
recipes: [c100x20_sl, c100x20_slmlp, c100x20_barlow]
seeds: [5, 6, 7]
grid:
  train.epochs: [100, 200, 500]
