extends: parts/pretrained.yaml
method: {name: simplecil}
