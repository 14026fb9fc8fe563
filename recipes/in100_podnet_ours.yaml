extends: [parts/in100_incremental.yaml, parts/podnet.yaml]
model: {stem: podnet, gates: two_stream}
framework: {alpha: 0.3, attention_new: 4.5, attention_old: 9.5, attention_source: 10}
method: {flat: 3, spatial: 4.5, balance_lr: 0.01}
train: {lr: 0.001}
