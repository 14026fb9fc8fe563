extends: [c100_barlow, parts/pair.yaml]
views:
  first: {min_area: 0.6, brightness: 0.8, contrast: 0.8, saturation: 0.8, hue: 0.4}
