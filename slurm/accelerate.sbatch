#!/usr/bin/env bash
# `accelerate launch` under Slurm, without submitit. With trajdist's environment active:
#
#   sbatch --nodes 2 --gpus-per-node 4 slurm/accelerate.sbatch train configs/base.yaml data.path=...
#
# One task runs all of a node's ranks, so --cpus-per-task must cover all of them.
# Without GPUs, RANKS_PER_NODE sets the number of CPU ranks.
#SBATCH --job-name=trajdist
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

max_requeues=${MAX_REQUEUES:-20}
world_size=$((SLURM_JOB_NUM_NODES * ${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}))
main_address=127.0.0.1
((SLURM_JOB_NUM_NODES == 1)) ||
    main_address=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

options=(--num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$world_size" --same_network)
options+=(--main_process_ip "$main_address" --main_process_port $((20000 + SLURM_JOB_ID % 10000)))
options+=(--multi_gpu --mixed_precision no --dynamo_backend no)
launch=(bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch "${options[@]}")
# Accelerate would give a single process only 5 seconds to save a checkpoint.
((world_size > 1)) || launch=(python)

# Slurm sends USR2 shortly before the time limit. The trap then sends TERM to the ranks, which save
# a checkpoint and exit. This shell does not receive that TERM.
is_near_time_limit=false
trap 'is_near_time_limit=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR2

srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" "${launch[@]}" -m trajdist "$@" &
srun_pid=$!
wait "$srun_pid"
status=$?

if $is_near_time_limit; then
    wait "$srun_pid" # USR2 interrupted the first wait
    ((${SLURM_RESTART_COUNT:-0} < max_requeues)) && exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
