# Two CPU ranks on the one-node cluster that slurm/local-cluster.sh starts.
partition: dev
gpus_per_node: 0
tasks_per_node: 2
cpus_per_task: 1
time_minutes: 30
setup:
  - export GLOO_SOCKET_IFNAME=lo
