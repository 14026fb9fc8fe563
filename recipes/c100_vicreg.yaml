extends: c100_barlow
method: {name: vicreg, lambdas: {cassle: 25}}
views:
  first: {min_area: 0.2, solarize: 0.1}
  second: {solarize: 0.1}
train: {optimizer: lars}
