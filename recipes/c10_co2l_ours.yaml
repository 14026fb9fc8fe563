extends: c10_co2l
model: {gates: two_stream}
framework: {alpha: 0.5, attention_new: 1, attention_old: 3.5, attention_source: 0.5}
method: {teacher_temperature: 0.1}
