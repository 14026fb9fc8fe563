extends: parts/c10_mammoth.yaml
method: {name: er}
train: {lr: 0.1}
