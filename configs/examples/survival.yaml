# For a cohort from:
#   trajdist pack TABLE --out COHORT --task survival --event-time died --follow-up last_seen
# Add data.path=COHORT and out=RUN.
validation:
  metric: concordance
  population: first # one image per series, so that concordance compares different patients
