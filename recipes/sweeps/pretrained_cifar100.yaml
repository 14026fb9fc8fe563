# The pretrained methods on CIFAR-100 in 10 tasks, and those of EASE's table in 20. docs/pretrained.md has the figures.
seeds: [0, 1, 2]
groups:
  - recipes: [c100_simplecil, c100_aper, c100_ease, c100_l2p, c100_dualprompt]
    grid: {scenario.increment: [10, 5]}
  - recipes: [c100_l2p, c100_dualprompt]
    set: {method.vote: true}
    grid: {scenario.increment: [10, 5]}
  - recipes: [c100_ranpac, c100_fecam, c100_coda, c100_slca, c100_inflora]
  - recipes: [c100_ranpac]
    set: {method.adapter_width: 0}
  - recipes: [c100_coda]
    set: {scenario.increment: 5, method.components: 5}
