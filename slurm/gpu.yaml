# A cluster profile for `trajdist submit --profile`. Copy it, and fill in your cluster's names.
# docs/slurm.md lists every key.
partition: null
account: null
qos: null
constraint: null # such as "a100|h100"
nodes: 1
gpus_per_node: 4 # or with a type, such as a100:4
cpus_per_task: 8
memory_gb: 128
time_minutes: 720
setup: [] # shell commands to run first, such as "module load cuda"
stage: null # a node-local directory to copy the shards to, such as $TMPDIR
