# DDP on one machine. Set --num_processes to the number of GPUs. Without GPUs, the ranks use CPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
main_process_ip: 127.0.0.1
