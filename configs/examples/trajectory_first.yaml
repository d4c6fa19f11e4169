# Trains only the trajectory branch, for frozen_teacher.yaml. Add data.path=COHORT.
out: runs/teacher
objective: trajectory
