# A tiny model without pretrained weights, which checks an installation in seconds.
# Add data.path=COHORT and out=RUN.
out: runs/smoke
data:
  image_size: 64
snapshot:
  backbone: vit_tiny_patch16_224
  pretrained: false
  options: {embed_dim: 48, depth: 2, num_heads: 2}
temporal:
  backbone: test_resnet
  pretrained: false
  heads: 4
align:
  dim: 32
train:
  steps: 20
  batch_size: 8
  lr: 1.0e-3
  backbone_lr_scale: 1
  precision: fp32
  compile: false
validation:
  every: 10
checkpoint:
  every: 10
log:
  every: 1
