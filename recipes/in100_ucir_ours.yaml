extends: [parts/in100_incremental.yaml, parts/ucir.yaml]
model: {gates: two_stream}
framework: {alpha: 0.3, attention_new: 2, attention_old: 0.5, attention_source: 2}
method: {flat: 3.5, ranking: 1.5, margin: 0.5}
train: {lr: 0.002}
