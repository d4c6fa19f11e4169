# For a cohort from: trajdist pack TABLE --out COHORT --label stage
# Add data.path=COHORT and out=RUN.
train:
  class_weights: balanced
validation:
  metric: balanced_accuracy
