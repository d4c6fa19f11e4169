# UNI, a ViT-L/16 for histology tiles, with LoRA. Add data.path=COHORT and out=RUN.
# It needs the [lora] extra. With access to the gated repository, download its weights first:
#   hf download MahmoodLab/UNI pytorch_model.bin --local-dir weights/uni
# docs/backbones.md says how far this config has been tested.
out: runs/uni
data:
  image_size: 224
snapshot:
  backbone: vit_large_patch16_224
  options: {init_values: 1.0e-5} # adds the layer scale that the weights have
  weights: weights/uni/pytorch_model.bin
  mean: [0.485, 0.456, 0.406]
  std: [0.229, 0.224, 0.225]
  lora_rank: 8
temporal:
  backbone: shared
