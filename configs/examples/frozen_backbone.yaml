# Small heads on the cached features of a frozen backbone, which train in seconds on a CPU.
# docs/paper.md tunes two of these settings.
data:
  image_size: 112
  feature_cache: features
augment: { zoom: 0, rotate: 0, shift: 0, brightness: 0, contrast: 0, gamma: 0 }
temporal:
  backbone: shared
  dilations: [1]
  heads: 2
align:
  method: cross_visit
  dim: 64
  weight: 0.1
  order: 0.02
train:
  freeze: [snapshot.backbone]
  steps: 300
  batch_size: 128
  lr: 1.0e-2
  head_weight_decay: 1
  prior_bias: true
  weight_by: image
validation:
  every: 50
