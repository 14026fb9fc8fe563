# UCIR's own settings. Its ranking weight of 1 is for a mean over two negatives.
extends: [parts/in100_incremental.yaml, parts/ucir.yaml]
method: {flat: 10, ranking: 0.5, margin: 0.5}
train: {lr: 0.1, schedule: step, milestones: [0.3333, 0.6667]}
