out: runs-format-2/interrupted
seed: 0
continue_from:
trackers: []
code_digest:
data:
  root: digits
  classes:
  image_size: 8
  mean: [0.3, 0.3, 0.3]
  std: [0.35, 0.35, 0.35]
  class_level:
  bit_depth:
  test_split:
  validation:
  allow_test_copies: false
  budget_gb:
scenario: {kind: classes, base: 2, increment: 2, order: natural, tasks: 2, skip: 
    0, fraction: 0.1, label_noise: 0.0, test_per_class: 10}
memory: {per_class: 2, total: null, selection: herding, round_down: false}
model: {backbone: resnet32, width: 4, stem: cifar, omit_relu: stages, 
    zero_init_residual: true, gates: none, head_init: torch, weights: null, 
    frozen: false}
views:
  weak:
    crop: pad
    center_fraction: 1.0
    padding: 1
    min_area: 0.08
    interpolation: bilinear
    flip: 0.0
    jitter: 0.0
    grayscale: 0.0
    blur: 0.0
    solarize: 0.0
    brightness: 0.0
    contrast: 0.0
    saturation: 0.0
    hue: 0.0
    blur_sigma: [0.1, 2.0]
    blur_window: 23
  strong:
    crop: resized
    center_fraction: 1.0
    padding: 4
    min_area: 0.6
    interpolation: bilinear
    flip: 0.0
    jitter: 0.8
    grayscale: 0.2
    blur: 0.0
    solarize: 0.0
    brightness: 0.4
    contrast: 0.4
    saturation: 0.4
    hue: 0.1
    blur_sigma: [0.1, 2.0]
    blur_window: 23
method: {name: replay, view: weak}
framework:
train:
  epochs: 2
  batch_size: 16
  last_batch: fill
  micro_batches: 1
  optimizer: sgd
  lr: 0.02
  momentum: 0.9
  betas: [0.9, 0.999]
  eps: 1e-08
  clip_norm:
  weight_decay: 0.0005
  schedule: cosine
  schedule_by: epoch
  final_lr: 0.0
  milestones: []
  step_factor: 0.1
  warmup_epochs: 0
  warmup_lr: 0.0
  groups: []
  first_lr: 0.1
  first_task_length: 1
  first_weight_decay:
  first_milestones:
  keep_momentum: false
  precision: fp32
  compile: auto
  cuda_graph: true
  candidates: auto
  batch_norm: global
  checkpoint_minutes: 10.0
evaluation:
  online_every:
  linear_probe:
  transfer: []
