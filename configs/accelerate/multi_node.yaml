# DDP on several machines that share the cohort and the run directory. Launch on each one, with
#   --machine_rank I --main_process_ip ADDRESS_OF_MACHINE_0
#   --num_machines MACHINE_COUNT --num_processes TOTAL_GPU_COUNT
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 8
main_process_port: 29500
rdzv_backend: static
same_network: true
