# DeepSpeed ZeRO-3: weights, gradients and the optimizer's state are split among the ranks.
# Pass --num_processes with your number of GPUs, and for several machines multi_node.yaml's flags.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2
main_process_ip: 127.0.0.1
rdzv_backend: static
same_network: true
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
