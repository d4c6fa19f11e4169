"""Signals, killed processes and a full disk, with real processes."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import (
    HANG_TIMEOUT_SECONDS,
    REPOSITORY_ROOT,
    SMOKE_CONFIG_PATH,
    build_smoke_config,
    build_torchrun_command,
    count_logged_steps,
    run_forked_process,
    start_forked_process,
    train_in_process,
    wait_for_process,
    wait_until,
)
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.errors import TrajdistError

pytestmark = pytest.mark.slow

ENDLESS_SETTINGS = {"train.steps": 100_000}


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start_training(cohort, run_directory):
    """Return a function that starts an endless run, and waits for `step_count` logged steps."""
    processes = []

    def start_and_wait(*settings, launcher=(sys.executable,), step_count=12):
        base_settings = [
            f"data.path={cohort.location}",
            f"out={run_directory}",
            "train.steps=100000",
        ]
        command = [
            *launcher,
            "-m",
            "trajdist",
            "train",
            SMOKE_CONFIG_PATH,
            *base_settings,
            *settings,
        ]
        processes.append(start_forked_process(*command))
        wait_until(lambda: count_logged_steps(run_directory) >= step_count, processes[-1])
        return processes[-1]

    yield start_and_wait
    for process in processes:
        process.kill()


def find_rank_process(launcher, rank):
    """Return the process of `rank`. torchrun starts the ranks in order."""
    children = psutil.Process(launcher.pid).children()
    return sorted(children, key=lambda child: (child.create_time(), child.pid))[rank]


def wait_for_failure(process):
    return wait_for_process(process, expect_success=False, timeout_seconds=HANG_TIMEOUT_SECONDS)


def get_last_checkpoint_step(run_directory):
    checkpoints = RunDirectory(run_directory).checkpoint_manager.list_checkpoints()
    assert not any(checkpoint.find_corruption() for checkpoint in checkpoints)
    return checkpoints[-1].read_model_info().step


def test_a_signal_to_one_rank_stops_all_ranks_at_the_same_step(start_training, run_directory):
    launcher = start_training(
        "train.strategy=zero2",
        "checkpoint.every=1000",
        launcher=build_torchrun_command(2),
        step_count=2,
    )
    find_rank_process(launcher, 1).send_signal(signal.SIGUSR2)
    output = wait_for_failure(launcher)
    assert f"Stopped and saved after step {count_logged_steps(run_directory)}." in output
    assert get_last_checkpoint_step(run_directory) == count_logged_steps(run_directory)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_process_group_saves_a_checkpoint(
    start_training, run_directory, signal_number
):
    process = start_training(
        "data.workers=2", "checkpoint.every=1000", "validation.every=10", step_count=3
    )
    os.killpg(process.pid, signal_number)  # as a terminal and Slurm do
    output = wait_for_failure(process)
    assert output.endswith(
        f"saved after step {count_logged_steps(run_directory)}. The same command resumes.\n"
    )
    assert (process.returncode, get_last_checkpoint_step(run_directory)) == (
        75,
        count_logged_steps(run_directory),
    )


def test_the_run_lock_is_held_until_the_launcher_is_killed(start_training, cohort, run_directory):
    launcher = start_training("data.workers=1", launcher=build_torchrun_command(1))
    with pytest.raises(TrajdistError, match="another job is training"):
        train_in_process(build_smoke_config(cohort, run_directory, ENDLESS_SETTINGS))
    orphan = find_rank_process(launcher, 0)
    launcher.kill()
    wait_until(lambda: not orphan.is_running() or orphan.status() == "zombie")
    with RunDirectory(run_directory).acquire_lock():
        assert get_last_checkpoint_step(run_directory) >= 10


def test_a_killed_loader_worker_is_reported(start_training, run_directory):
    process = start_training("data.workers=1")
    oldest, *_ = sorted(psutil.Process(process.pid).children(), key=psutil.Process.create_time)
    oldest.kill()
    output = wait_for_failure(process)
    assert "error: a loader worker died" in output
    assert "Traceback" not in output
    assert get_last_checkpoint_step(run_directory) >= 10


@pytest.mark.parametrize(
    ("signal_number", "message"),
    [(signal.SIGKILL, "SIGKILL"), (signal.SIGSTOP, "did not answer within train.timeout_minutes")],
)
def test_a_killed_or_suspended_rank_terminates_the_job(
    start_training, run_directory, signal_number, message
):
    launcher = start_training("train.timeout_minutes=0.3", launcher=build_torchrun_command(2))
    main_rank, other_rank = find_rank_process(launcher, 0), find_rank_process(launcher, 1)
    other_rank.send_signal(signal_number)
    wait_until(lambda: not main_rank.is_running())
    if other_rank.is_running():
        other_rank.kill()  # as the launcher would, after half a minute
    assert message in wait_for_failure(launcher)
    assert get_last_checkpoint_step(run_directory) >= 10


def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint_valid(cohort, run_directory):
    run_directory.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", run_directory]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    try:
        with pytest.raises((TrajdistError, OSError), match="No space left on device"):
            train_in_process(
                build_smoke_config(
                    cohort, run_directory, {"checkpoint.every": 1, "checkpoint.keep": 99}
                )
            )
        failed_step = (
            get_last_checkpoint_step(run_directory) + 1
        )  # it is written while the next step runs
        assert failed_step > 1 and count_logged_steps(run_directory) in (
            failed_step,
            failed_step + 1,
        )
    finally:
        subprocess.run(["umount", "--lazy", run_directory], check=True)


def test_the_fault_drill_loses_no_run():
    output = run_forked_process(
        sys.executable,
        REPOSITORY_ROOT / "benchmarks/fault_drill.py",
        "--kills",
        3,
        "--layouts",
        "single",
        "zero2:2",
    )
    assert "3 kills" in output
    assert "0 lost, 0 diverged" in output
