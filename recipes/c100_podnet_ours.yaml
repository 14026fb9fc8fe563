extends: c100_podnet
model: {gates: two_stream}
framework: {alpha: 0.7, attention_new: 9, attention_old: 4, attention_source: 7.5}
method: {flat: 1}
