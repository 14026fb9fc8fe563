# SS-IL on the demo's digits: 4 classes, then 3 x 2 more.
extends: digits
method: {name: ssil.py:SSIL, temperature: 2}
memory: {total: 100, selection: random}
model: {gates: none, omit_relu: none}
framework: null
