# For a cohort from: trajdist pack TABLE --out COHORT --label percent --task regression
# Add data.path=COHORT and out=RUN.
validation:
  metric: mae
