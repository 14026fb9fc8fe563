extends: in100_il
model: {gates: two_stream}
framework: {alpha: 0.3, attention_new: 7, attention_old: 6, attention_source: 7.5}
