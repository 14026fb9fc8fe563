extends: c100_il
model: {gates: two_stream}
framework: {alpha: 0.7, attention_new: 1.5, attention_old: 4.5, attention_source: 4.5}
