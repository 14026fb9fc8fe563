# Marczak et al.'s final best k-NN accuracy on IN100/5.
seeds: [5, 6, 7]
groups:
  - recipes: [in100_sl, in100_slmlp, in100_trex, in100_supcon, in100_barlow, in100_simclr]
  - recipes: [in100_sl]
    set: {train.lr: 0.015}  # the official scripts' rate; the recipe has the supplement's
  - recipes: [in100_slmlp]
    set: {method.strategy: pfr}
  - recipes: [in100_barlow]
    set: {method.strategy: cassle}
