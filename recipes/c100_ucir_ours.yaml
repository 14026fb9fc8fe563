extends: c100_ucir
model: {gates: two_stream}
framework: {alpha: 0.7, attention_new: 2, attention_old: 3.5, attention_source: 4}
method: {flat: 2.5, ranking: 1}
