# The paper's model at 224 px, from pretrained weights. Add data.path=COHORT and out=RUN.
# docs/configuration.md lists every key. Omitted keys keep their defaults.
out: runs/base
data:
  image_size: 224
  max_visits: 16
snapshot:
  backbone: vit_small_patch16_224.dino
temporal:
  backbone: resnet18.a1_in1k
align:
  method: linear
train:
  epochs: 10
  batch_size: 16 # patients per step, summed over all ranks
