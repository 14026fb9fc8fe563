# DER++ on the demo's digits: 4 classes, then 3 x 2 more.
extends: digits
method: {name: derpp.py:DERpp, alpha: 0.1, beta: 0.5}
memory: {total: 100, selection: random}
model: {gates: none, omit_relu: none}
framework: null
