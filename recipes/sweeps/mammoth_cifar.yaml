# Mammoth's replay methods. Read the last accuracy and task_il; docs/baselines.md has the published ones.
seeds: [0, 1, 2]
groups:
  - recipes: [c10_er, c10_derpp, c10_erace, c10_agem, c100_er, c100_derpp, c100_erace, c100_agem, c10_erace_online]
  - recipes: [c10_er, c10_erace, c10_agem]
    set: {memory.total: 200}
  - recipes: [c10_derpp]
    set: {memory.total: 200, method.alpha: 0.1}
