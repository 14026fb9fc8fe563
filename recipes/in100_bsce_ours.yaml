extends: in100_bsce
model: {gates: two_stream}
framework: {alpha: 0.7, attention_new: 3, attention_old: 7.5, attention_source: 0.5}
