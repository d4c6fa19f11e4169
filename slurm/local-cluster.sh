#!/usr/bin/env bash
# A one-node Slurm on loopback, for tests and for trying `trajdist submit`. It needs Debian's
# slurm-wlm and munge, and root. It shares nothing with a Slurm that the machine may already run.
#
#   eval "$(slurm/local-cluster.sh start DIR)"    # sets SLURM_CONF
#   slurm/local-cluster.sh stop DIR
set -euo pipefail

usage="usage: $0 start|stop DIR"
action=${1:?$usage}
state_directory=$(realpath -m "${2:?$usage}")
host=$(hostname -s)
export SLURM_CONF=$state_directory/slurm.conf PATH=$PATH:/usr/sbin

# Retry a command until it succeeds, for at most a minute.
wait_until() {
    for _ in $(seq 300); do
        "$@" && return
        sleep 0.2
    done
    echo "timed out waiting for: $*. See the logs in $state_directory" >&2
    return 1
}
is_node_idle() { [[ $(sinfo --noheader --partition dev --format %T 2>/dev/null) == idle ]]; }
is_queue_empty() { [[ -z $(squeue --noheader 2>/dev/null) ]]; }
has_process_exited() { ! grep -qs '^State:\s[^Z]' "/proc/$1/status"; }

write_config() {
    echo CgroupPlugin=cgroup/v1 >"$state_directory/cgroup.conf"
    # Two placeholder GPUs, backed by harmless devices, let Slurm schedule GPU requests.
    printf 'Name=gpu Type=placeholder File=%s Flags=no_gpu_env\n' /dev/full /dev/zero \
        >"$state_directory/gres.conf"
    cat >"$SLURM_CONF" <<EOF
ClusterName=local
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$state_directory/munge.socket,cred_expire=5
StateSaveLocation=$state_directory/controller
SlurmdSpoolDir=$state_directory/node
SlurmctldPidFile=$state_directory/slurmctld.pid
SlurmdPidFile=$state_directory/slurmd.pid
SlurmctldLogFile=$state_directory/slurmctld.log
SlurmdLogFile=$state_directory/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=$host NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:placeholder:2
PartitionName=dev Nodes=ALL Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=10
EOF
}

start_cluster() {
    # The daemons listen on the address of this machine's name.
    if [[ $(getent ahostsv4 "$(hostname)") != 127.* ]]; then
        echo "$(hostname) must resolve to a loopback address; see /etc/hosts" >&2
        exit 1
    fi
    mkdir -p "$state_directory/controller" "$state_directory/node"
    write_config
    mungekey --create --force --keyfile "$state_directory/munge.key"
    munged --force --key-file "$state_directory/munge.key" \
        --socket "$state_directory/munge.socket" --pid-file "$state_directory/munged.pid" \
        --log-file "$state_directory/munged.log" --seed-file "$state_directory/munged.seed"
    slurmctld -c
    slurmd
    wait_until is_node_idle
}

stop_cluster() {
    if [[ -e $state_directory/slurmctld.pid ]]; then
        scancel --user root || true
        wait_until is_queue_empty || true
    fi
    for daemon in slurmd slurmctld munged; do
        pid=$(cat "$state_directory/$daemon.pid" 2>/dev/null) || continue
        [[ $(cat "/proc/$pid/comm" 2>/dev/null) == "$daemon" ]] || continue
        kill "$pid"
        wait_until has_process_exited "$pid"
    done
}

case $action in
start)
    start_cluster >&2
    printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
    ;;
stop) stop_cluster ;;
*)
    echo "$usage" >&2
    exit 2
    ;;
esac
