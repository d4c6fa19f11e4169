# RAD-DINO, a ViT-B/14 for chest X-rays, with LoRA. Add data.path=COHORT and out=RUN.
# It needs the [transformers] and [lora] extras, and a cohort packed with --size 518.
# It was pretrained on ChestX-ray14, CheXpert, MIMIC-CXR, PadChest and BRAX, so a test split from
# one of those is not held out. docs/backbones.md says how far this config has been tested.
out: runs/rad-dino
data:
  image_size: 518
snapshot:
  backbone: hf-hub:microsoft/rad-dino
  frozen_blocks: 8
  lora_rank: 8
temporal:
  backbone: shared
