# PODNet with the framework, sized for a laptop: 4 digits, then 3 x 2 more.
extends: c100_podnet_ours
data: {root: digits, image_size: 16, mean: [0.3, 0.3, 0.3], std: [0.35, 0.35, 0.35]}
scenario: {base: 4, increment: 2, order: natural}
model: {width: 16}
views:
  weak: {padding: 1, flip: 0}
  strong: {min_area: 0.6, flip: 0}
method: {flat: 0.25, spatial: 0.5}
train: {epochs: 12, batch_size: 32}
