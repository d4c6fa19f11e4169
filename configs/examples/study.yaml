# trajdist study configs/examples/study.yaml data.path=COHORT out=studies/mine
# With both backbones frozen, their features are computed once, and a run takes seconds.
align:
  dim: 128
train:
  freeze: [snapshot.backbone, temporal.backbone]
