extends: parts/c100_pycil.yaml
method: {name: wa}
