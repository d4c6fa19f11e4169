# Two small branches without pretrained weights. They learn the synthetic disease in about a minute.
data:
  image_size: 64
snapshot:
  backbone: vit_tiny_patch16_224
  pretrained: false
  options: {patch_size: 8, embed_dim: 64, depth: 2, num_heads: 2}
temporal:
  backbone: test_resnet
  pretrained: false
  heads: 4
align:
  dim: 64
train:
  epochs: 12
  lr: 1.0e-3
  backbone_lr_scale: 1
  precision: fp32
  compile: false
validation:
  every: 44
