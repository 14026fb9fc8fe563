# Figure 2 of Murata et al.'s supplement: AIA as each of the framework's weights varies alone.
# The values are a reconstruction: they span the search spaces of its Table 2.
recipes: [c100_bsce_ours]
seeds: [0, 1, 2]
groups:
  - {}
  - grid: {framework.alpha: [0.3, 0.5]}
  - grid: {framework.attention_source: [0.5, 2, 6, 8, 10]}
  - grid: {framework.attention_old: [0.5, 4, 6, 8, 10]}
  - grid: {framework.attention_new: [0.5, 4, 6, 8, 10]}
