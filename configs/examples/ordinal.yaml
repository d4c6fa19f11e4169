# For a cohort from: trajdist pack TABLE --out COHORT --label grade --task ordinal
# Add data.path=COHORT and out=RUN.
validation:
  metric: quadratic_kappa
