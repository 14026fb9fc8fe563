extends: c100_sl
method: {name: slmlp, lambdas: {pfr: 3}}
views:
  first: {min_area: 0.6, jitter: 0.8, brightness: 0.4, contrast: 0.4, saturation: 0.2, hue: 0.1}
