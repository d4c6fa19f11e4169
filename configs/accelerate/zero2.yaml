# DeepSpeed ZeRO-2: gradients and optimizer state are sharded across the ranks.
# Set --num_processes to the number of GPUs. For several machines, add the flags in multi_node.yaml.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
main_process_ip: 127.0.0.1
rdzv_backend: static
same_network: true
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
