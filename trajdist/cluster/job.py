"""One task of a Slurm job, which joins the other ranks, runs a command, and requeues if stopped.

submitit requeues from a signal handler on rank 0 alone, while the other ranks are in the middle of
a step. trajdist therefore replaces submitit's handlers, and enforces its own limit on requeues.
"""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from submitit.helpers import TorchDistributedEnvironment

from trajdist.utils import interrupts
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

SLURM_COMMAND_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Job:
    """The callable that submitit runs in each task.

    Queued jobs are pickled, so this class's import path and field names must not change.

    Attributes:
        run_command: Runs a command line, and returns its exit status.
        arguments: The command line, without the program's name.
        folder: The working directory.
        max_requeues: The number of restarts after which the job no longer requeues itself.
        allows_requeue: False if the profile forbids requeueing.
    """

    run_command: Callable[[list[str]], int]
    arguments: list[str]
    folder: Path
    max_requeues: int
    allows_requeue: bool = True

    def __call__(self) -> None:
        """Run the command in `folder` as one rank, with signal handlers and Hugging Face offline.

        After a nonzero status, exit the process instead of returning. Rank 0 first requeues the job
        if `interrupts.should_requeue_job` holds. The other ranks then exit with 0, as does rank 0
        if the requeue succeeded.
        """
        interrupts.install_signal_handlers()
        os.chdir(self.folder)
        _export_rank_environment()
        os.environ["HF_HUB_OFFLINE"] = "1"  # `submit` has downloaded the pretrained weights
        status = self.run_command(self.arguments)
        if status == 0:
            return
        if interrupts.should_requeue_job(status):
            # If another task exited with an error, Slurm would kill rank 0 before it requeues.
            status = 0 if os.environ["RANK"] != "0" or self._requeue_job() else status
        sys.stdout.flush()
        # After a return, submitit would record a result, and other ranks could block the exit.
        os._exit(status)

    def _requeue_job(self) -> bool:
        """Run `scontrol requeue` for this job, and return whether it was run.

        It is not run unless the job's state is RUNNING, `allows_requeue` is set, and the job has
        restarted fewer than `max_requeues` times.
        """
        job_id = os.environ["SLURM_JOB_ID"]
        restart_count = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        if "SLURM_ARRAY_JOB_ID" in os.environ:  # one task's SLURM_JOB_ID names the whole array
            job_id = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
        # SIGTERM is also sent by `scancel`, and on pre-emption, after which Slurm itself requeues.
        state = _run_slurm_command("squeue", "--noheader", "--format=%T", f"--jobs={job_id}")
        if state != "RUNNING":
            return False
        if not self.allows_requeue:
            logger.info("Not requeueing: slurm.sbatch sets requeue to false. Submit the job again.")
            return False
        limit = self.max_requeues
        if restart_count >= limit:
            logger.info(f"Not requeueing: slurm.max_requeues is {limit}. Submit the job again.")
            return False
        logger.info(f"Requeueing job {job_id} ({restart_count + 1} of at most {limit} times).")
        _run_slurm_command("scontrol", "requeue", job_id)
        return True


def _export_rank_environment() -> None:
    """Set the environment variables that torchrun would, from those of Slurm."""
    environment = TorchDistributedEnvironment()
    if environment.local_world_size == environment.world_size:
        environment.master_addr = "127.0.0.1"
    # All of the node's GPUs stay visible, because each rank selects one by its local rank.
    environment.export(set_cuda_visible_devices=False, overwrite=True)
    os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))


def _run_slurm_command(*command: str) -> str:
    """Run a Slurm client command, and return its output."""
    # squeue takes filters from the environment, which could hide the job.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    timeout = SLURM_COMMAND_TIMEOUT_SECONDS
    return subprocess.check_output(command, env=env, text=True, timeout=timeout).strip()
