extends: parts/c100_mammoth.yaml
method: {name: agem}
