extends: parts/c100_pycil.yaml
method: {name: der}
train: {milestones: [0.471, 0.706, 0.882]}  # epochs 80, 120 and 150
