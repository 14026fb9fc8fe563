extends: parts/c10_mammoth.yaml
method: {name: agem}
