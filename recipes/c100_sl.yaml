extends: parts/c100_representation.yaml
method: {name: sl, lambdas: {pfr: 10}}
views:
  first: {min_area: 0.9}
train: {epochs: 100, batch_size: 64, lr: 0.025}
