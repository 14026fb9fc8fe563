extends: [c100_slca, parts/inr.yaml]
data: {mean: [0, 0, 0], std: [1, 1, 1]}
views: {weak: {min_area: 0.05, interpolation: bilinear, jitter: 0, brightness: 0}}
