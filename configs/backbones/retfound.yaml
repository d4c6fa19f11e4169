# RETFound, a ViT-L/16 for color fundus photographs. Add data.path=COHORT and out=RUN.
# With access to the gated repository, download its weights first:
#   hf download YukunZhou/RETFound_mae_natureCFP RETFound_mae_natureCFP.pth --local-dir weights
# It was pretrained partly on public data sets. docs/backbones.md says how far this config has
# been tested.
out: runs/retfound
data:
  image_size: 224
snapshot:
  backbone: vit_large_patch16_224
  weights: weights/RETFound_mae_natureCFP.pth
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  frozen_blocks: 12
temporal:
  backbone: shared
