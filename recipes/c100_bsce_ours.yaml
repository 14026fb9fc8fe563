extends: c100_bsce
model: {gates: two_stream}
framework: {alpha: 0.7, attention_new: 2.5, attention_old: 1.5, attention_source: 4}
