# For a cohort from:
#   trajdist pack TABLE --out COHORT --horizon 2 --event-time icu --event-time shock --follow-up discharged --measure lactate --static age --static sex
# Add data.path=COHORT and out=RUN.
temporal:
  time_encoding: true
  time_decay: true
