# For a cohort from: trajdist pack TABLE --out COHORT --label findings
# Add data.path=COHORT and out=RUN.
train:
  class_weights: balanced
validation:
  metric: average_precision
