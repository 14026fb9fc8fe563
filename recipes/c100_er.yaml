extends: parts/c100_mammoth.yaml
method: {name: er}
train: {lr: 0.1}
