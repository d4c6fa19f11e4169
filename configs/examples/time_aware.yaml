# Causal attention that uses the time between visits. Add data.path=COHORT and out=RUN.
temporal:
  causal: true
  time_encoding: true
  time_decay: true
