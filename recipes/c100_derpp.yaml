extends: parts/c100_mammoth.yaml
method: {name: derpp, alpha: 0.3, beta: 0.5}
train: {step_factor: 0.2}
