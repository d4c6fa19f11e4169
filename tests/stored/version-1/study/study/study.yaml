out: study/study
seed: 0
objective: null
data:
  path: study/cohort
  use: both
  extra: []
  fold: null
  patients: null
  workers: null
  stage: null
  max_visits: 16
  image_size: 16
augment:
  zoom: 0.15
  rotate: 10.0
  shift: 0.05
  brightness: 0.1
  contrast: 0.2
  gamma: 0.2
  flip: false
snapshot:
  backbone: vit_tiny_patch16_224
  pretrained: false
  options:
    patch_size: 8
    embed_dim: 8
    depth: 1
    num_heads: 1
  drop_path: 0.0
  batch_norm: auto
temporal:
  backbone: vit_tiny_patch16_224
  pretrained: false
  options:
    patch_size: 8
    embed_dim: 8
    depth: 1
    num_heads: 1
  drop_path: 0.0
  batch_norm: auto
  dilations:
  - 1
  kernel: 3
  heads: 1
  dropout: 0.0
  causal: false
  scaled: false
  time_encoding: false
  time_decay: false
  image_pooling: mean
  pooling: received
init:
  snapshot: null
  temporal: null
align:
  method: linear
  weight: 1.0
  warmup: 0.0
  teacher_gradient: true
  order: 0.0
  bandwidth: 1.0
  shuffled: false
  dim: 8
pretrain:
  mask: 0.5
  temperature: 0.2
  contrastive_weight: 0.1
train:
  steps: 4
  epochs: null
  batch_size: 2
  micro_batch: null
  optimizer: adamw
  lr: 0.001
  backbone_lr_scale: 1.0
  freeze:
  - snapshot.backbone
  - temporal.backbone
  warmup: 0.1
  weight_decay: 0.05
  clip: 1.0
  class_weights: null
  weight_by: patient
  precision: fp32
  tf32: true
  strategy: null
  activation_checkpointing: false
  compile: null
  cuda_graphs: false
  timeout_minutes: 15.0
validation:
  every: 10
  metric: null
  population: all
  sensitivity: null
checkpoint:
  every: 2
  minutes: 5.0
  keep: 2
log:
  every: 1
  profile: null
study:
  methods:
  - linear
  seeds: 2
  workers: 1
