# Marczak et al.'s final best k-NN accuracy on C10/5, C100/5 and C100/20.
seeds: [5, 6, 7]
groups:
  - recipes: [c10_sl, c10_slmlp, c10_trex, c10_supcon, c10_barlow, c10_simclr]
  - recipes: [c100_sl, c100_slmlp, c100_trex, c100_supcon, c100_barlow, c100_simclr]
  - recipes: [c100x20_sl, c100x20_slmlp, c100x20_trex, c100x20_supcon, c100x20_barlow, c100x20_simclr]
  - recipes: [c10_sl, c100_sl, c100x20_sl]
    set: {train.lr: 0.015}  # the official scripts' rate; the recipes have the supplement's
  - recipes: [c10_slmlp, c100_slmlp]
    set: {method.projector.reset: false}
  - recipes: [c100_slmlp]
    set: {method.strategy: pfr}
  - recipes: [c100_barlow]
    set: {method.strategy: cassle}
