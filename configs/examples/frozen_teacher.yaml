# Uses the trajectory branch that trajectory_first.yaml trained as a frozen teacher.
# Add data.path=COHORT and out=RUN.
init:
  temporal: runs/teacher
train:
  freeze: [temporal] # omit this key to fine-tune the trajectory branch
