# B.4 of Marczak et al.'s supplement: task exclusion, and Barlow Twins at SL+MLP's length and rate.
# The scenario, C100/5, is a reconstruction. Compare each pair with `onward eval RUN --without-first OTHER`.
seeds: [5, 6, 7]
grid:
  scenario.skip: [0, 1]
groups:
  - recipes: [c100_sl, c100_slmlp, c100_barlow]
  - recipes: [c100_barlow]
    set: {train.epochs: 100, train.lr: 0.025}
