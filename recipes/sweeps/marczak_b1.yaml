# B.1 of Marczak et al.'s supplement: is the projector better drawn anew for each task, or kept?
# The recipes reset SL+MLP's and keep the others.
seeds: [5, 6, 7]
groups:
  - recipes: [c10_slmlp, c100_slmlp, c10_barlow, c100_barlow, c10_simclr, c100_simclr]
  - recipes: [c10_slmlp, c100_slmlp]
    set: {method.projector.reset: false}
  - recipes: [c10_barlow, c100_barlow, c10_simclr, c100_simclr]
    set: {method.projector.reset: true}
