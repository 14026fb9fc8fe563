# Our reconstruction of Murata et al.'s framework, one ingredient at a time, where the paper gains most. Read AIA,
# AA_old and AA_new. docs/results.md has a small version for CPUs.
recipes: [c100_il, c100_bsce]
seeds: [0, 1, 2]
grid:
  scenario.increment: [5]
groups:
  - {}
  - set: {method.view: strong}
  - set: {model.gates: se}
  - set: {model.gates: two_stream}
  # SimSiam joins the two streams: first with no attention term, then with each alone, then with all three.
  - recipes: [c100_il_ours, c100_bsce_ours]
    set: {framework.attention_source: 0, framework.attention_new: 0, framework.attention_old: 0}
  - recipes: [c100_il_ours, c100_bsce_ours]
    set: {framework.attention_new: 0, framework.attention_old: 0}
  - recipes: [c100_il_ours, c100_bsce_ours]
    set: {framework.attention_source: 0, framework.attention_old: 0}
  - recipes: [c100_il_ours, c100_bsce_ours]
    set: {framework.attention_source: 0, framework.attention_new: 0}
  - recipes: [c100_il_ours, c100_bsce_ours]
