# DINOv3 ViT-B/16, pretrained on web images, with LoRA. Add data.path=COHORT and out=RUN.
# It needs the [transformers] and [lora] extras, and access to the gated repository.
# docs/backbones.md says how far this config has been tested.
out: runs/dinov3
data:
  image_size: 224
snapshot:
  backbone: hf-hub:facebook/dinov3-vitb16-pretrain-lvd1689m
  lora_rank: 8
temporal:
  backbone: shared
