"""Slurm jobs, through submitit. `submit` runs on the login node, and `job` on compute nodes."""
