# One GPU, or the CPU. The same as running `trajdist train` directly.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
