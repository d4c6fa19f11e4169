# Many images per visit, such as a slide's tiles. Add data.path=COHORT and out=RUN.
temporal:
  image_pooling: gated
  pooling: gated # or monotonic, for weights that never decrease with time
train:
  batch_size: 4
augment:
  flip: true # a tile has no left or right side
