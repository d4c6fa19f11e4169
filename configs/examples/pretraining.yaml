# trajdist pretrain configs/examples/pretraining.yaml data.path=COHORT out=runs/pretrained
# trajdist train configs/base.yaml data.path=COHORT init.snapshot=runs/pretrained
# Pretraining starts from DINO's weights. To start from random weights, add
# snapshot.pretrained=false train.backbone_lr_scale=1, and train for many more epochs.
train:
  epochs: 50
  batch_size: 64 # a larger batch gives more contrastive negatives
validation:
  every: 200 # each linear probe encodes the images of up to 1,000 training patients
