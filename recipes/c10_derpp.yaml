extends: parts/c10_mammoth.yaml
method: {name: derpp, alpha: 0.2, beta: 0.5}  # with memory.total=200, alpha is 0.1
