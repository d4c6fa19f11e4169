# Attention scaled by 1/√d, to compare with base.yaml. Add data.path=COHORT and out=RUN.
temporal:
  scaled: true
