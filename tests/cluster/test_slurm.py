"""Jobs on a real Slurm: the one-node cluster of slurm/local-cluster.sh, which .ci/run starts."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from tests.support import (
    CPU_ONLY_ENVIRONMENT,
    REPOSITORY_ROOT,
    SMOKE_CONFIG_PATH,
    SUBPROCESS_ENVIRONMENT,
    build_torchrun_command,
    count_logged_steps,
    flatten_weights,
    invoke_cli,
    read_training_metrics,
    run_forked_process,
    wait_until,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        "TRAJDIST_TEST_SLURM" not in os.environ,
        reason="needs slurm/local-cluster.sh to be running, and TRAJDIST_TEST_SLURM=1",
    ),
]

STEP_COUNT = 80
JOB_POLL_SECONDS = 0.25  # each query starts a process, which competes with the job for a core
PROFILE_ARGUMENTS = ["--profile", REPOSITORY_ROOT / "slurm/local.yaml"]
SHELL_SPECIAL_NAME = 'it\'s a $(touch injected); `x` #1 & "run"'
PLUGIN_SOURCE = """
import trajdist
from trajdist.objectives.alignment import MMDAlignment


@trajdist.register_alignment("squared")
class SquaredAlignment(MMDAlignment):
    def compute_features(self, embeddings):
        return embeddings.square()
"""


def run_slurm_command(*arguments):
    return subprocess.check_output(list(map(str, arguments)), text=True).strip()


def read_job_field(job_id, name):
    return re.search(rf"{name}=(\w+)", run_slurm_command("scontrol", "show", "job", job_id))[1]


def get_job_state(job_id):
    return read_job_field(job_id, "JobState")


def wait_for_job_state(job_id, *states):
    def has_reached_state():
        time.sleep(JOB_POLL_SECONDS)
        return get_job_state(job_id) in states

    wait_until(has_reached_state)


def wait_for_job(job_id):
    """Return the job's final state and its restart count."""
    wait_for_job_state(job_id, "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")
    return get_job_state(job_id), int(read_job_field(job_id, "Restarts"))


def submit_job(*arguments):
    output = invoke_cli("submit", *arguments, *PROFILE_ARGUMENTS)
    job_id, log_path = re.search(r"Submitted job (\d+).* log will be (.+)", output).groups()
    assert "tail -F" in output
    return job_id, Path(log_path)


@pytest.fixture(autouse=True)
def job_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (SUBPROCESS_ENVIRONMENT | CPU_ONLY_ENVIRONMENT).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    yield
    for line in run_slurm_command("squeue", "--noheader", "--format=%i %Z").splitlines():
        if line.endswith(str(tmp_path)):
            run_slurm_command("scancel", line.split()[0])


@pytest.fixture(scope="module")
def settings(cohort, tmp_path_factory):
    """The alignment comes from a plugin, which each job and each requeue must import."""
    plugin_path = tmp_path_factory.mktemp("plugin") / "slurm_plugin.py"
    plugin_path.write_text(PLUGIN_SOURCE)
    return [
        f"data.path={cohort.location}",
        f"train.steps={STEP_COUNT}",
        "checkpoint.every=1000",
        f"plugins=[{plugin_path}]",
        "align.method=squared",
    ]


@pytest.fixture(scope="module")
def uninterrupted_run(settings, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted_run")
    run_forked_process(
        *build_torchrun_command(2),
        "-m",
        "trajdist",
        "train",
        SMOKE_CONFIG_PATH,
        *settings,
        f"out={run_directory}",
    )
    return run_directory


def assert_runs_equal(run_directory, uninterrupted_run):
    assert torch.equal(flatten_weights(run_directory), flatten_weights(uninterrupted_run))
    logged_steps = [line["step"] for line in read_training_metrics(run_directory)]
    assert logged_steps == list(range(1, STEP_COUNT + 1))


def test_job_resumes_after_a_signal_and_after_preemption(settings, uninterrupted_run, tmp_path):
    run_directory = tmp_path / SHELL_SPECIAL_NAME
    config = shutil.copy(SMOKE_CONFIG_PATH, tmp_path / "config.yaml")
    (stage_directory := tmp_path / "disk").mkdir()
    overrides = [
        f"slurm.name={SHELL_SPECIAL_NAME}",
        f"slurm.stage={stage_directory}",
        "data.workers=1",
    ]
    job_id, log_path = submit_job("train", config, *settings, f"out={run_directory}", *overrides)
    config.write_text("edited: after submission")
    job_name = run_slurm_command("squeue", "--noheader", "--format=%j", "--jobs", job_id)
    assert job_name == SHELL_SPECIAL_NAME

    wait_until(lambda: count_logged_steps(run_directory) >= 2)
    run_slurm_command("scancel", "--signal=USR2", job_id)
    wait_for_job_state(job_id, "PENDING")
    signal_step = count_logged_steps(run_directory)
    wait_until(lambda: count_logged_steps(run_directory) >= signal_step + 2)
    run_slurm_command("srun", "--partition=urgent", "--ntasks=2", "true")
    preemption_step = count_logged_steps(run_directory)

    assert wait_for_job(job_id) == ("COMPLETED", 2), log_path.read_text()
    resumed_steps = re.findall(r"Resuming after step (\d+)", log_path.read_text())
    assert resumed_steps == [str(signal_step), str(preemption_step)]
    assert_runs_equal(run_directory, uninterrupted_run)
    assert not list(stage_directory.iterdir())
    assert not list(tmp_path.rglob("injected"))


@pytest.mark.parametrize(
    ("scancel_options", "max_requeues", "expected_state"),
    [([], 5, "CANCELLED"), (["--signal=USR2"], 0, "FAILED")],
)
def test_job_saves_without_requeueing_if_cancelled_or_at_max_requeues(
    settings, tmp_path, scancel_options, max_requeues, expected_state
):
    overrides = [
        "train.steps=100000",
        f"slurm.max_requeues={max_requeues}",
        "slurm.tasks_per_node=1",
    ]
    job_id, log_path = submit_job("train", SMOKE_CONFIG_PATH, *settings, "out=run", *overrides)
    wait_until(lambda: count_logged_steps(tmp_path / "run") >= 2)
    run_slurm_command("scancel", *scancel_options, job_id)
    assert wait_for_job(job_id) == (expected_state, 0)
    assert f"saved after step {count_logged_steps(tmp_path / 'run')}." in log_path.read_text()


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("gpus_per_node=placeholder:2", r"TresPerNode=gres.gpu:placeholder:2\s"),
        ("sbatch={gres: 'gpu:placeholder:2'}", r"TresPerNode=gres.gpu:placeholder:2\s"),
        ("sbatch={gpus: 2}", r"TresPerJob=gres.gpu:2\s"),
        ("sbatch={requeue: false}", r"Requeue=0\s"),
        ("sbatch={time: '1-00:00', job-name: other}", r"JobName=other\s.*TimeLimit=1-00:00:00\s"),
    ],
)
def test_slurm_records_what_the_profile_requests(finished_run, monkeypatch, override, expected):
    for name, value in {"PARTITION": "urgent", "TIMELIMIT": "5", "REQUEUE": ""}.items():
        monkeypatch.setenv(f"SBATCH_{name}", value)  # sbatch would prefer it to the script
    job_id, _ = submit_job("evaluate", finished_run, f"slurm.{override}", "slurm.setup=[exit]")
    description = run_slurm_command("scontrol", "show", "job", job_id) + "\n"
    assert re.search(expected, description, re.DOTALL)
    assert "Partition=dev " in description and "NumTasks=2 " in description


def test_job_with_unusable_gpus_fails_with_a_traceback_on_request(finished_run, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")  # no such device, even where GPUs exist
    monkeypatch.setenv("TRAJDIST_TRACEBACK", "1")
    overrides = ["slurm.gpus_per_node=placeholder:1", "slurm.tasks_per_node=1"]
    job_id, log_path = submit_job("evaluate", finished_run, "--out", "scores", *overrides)
    assert wait_for_job(job_id) == ("FAILED", 0)
    assert "error on rank 0: Slurm allocated GPUs (SLURM_GPUS_ON_NODE=1)" in log_path.read_text()
    assert "[rank0]: Traceback" in log_path.read_text()


def test_job_does_not_requeue_itself_if_requeue_is_false(manifest, monkeypatch):
    def return_stopped_status(arguments):  # pickled by value, so the job does not import torch
        return os.EX_TEMPFAIL

    monkeypatch.setattr("trajdist.cli.outcome.exit_status", return_stopped_status)
    job_id, log_path = submit_job(
        "pack", manifest, "--out", "cohort", "slurm.sbatch={requeue: false}"
    )
    assert wait_for_job(job_id) == ("FAILED", 0)
    assert "Not requeueing: slurm.sbatch sets requeue to false" in log_path.read_text()


def test_job_with_a_failed_rank_is_not_requeued(settings, tmp_path):
    job_id, log_path = submit_job(
        "train", SMOKE_CONFIG_PATH, *settings, "out=run", "train.steps=100000"
    )
    wait_until(lambda: count_logged_steps(tmp_path / "run") >= 2)
    process_table = run_slurm_command("scontrol", "listpids", f"{job_id}.0")
    process_rows = [line.split() for line in process_table.splitlines()[1:]]
    main_pid, other_pid = (
        next(int(row[0]) for row in process_rows if row[-1] == rank) for rank in "01"
    )
    # Simulate a long step, so that rank 0 gets Slurm's SIGTERM before it sees the failure.
    os.kill(main_pid, signal.SIGSTOP)
    os.kill(other_pid, signal.SIGKILL)
    time.sleep(2)
    with suppress(ProcessLookupError):
        os.kill(main_pid, signal.SIGCONT)
    assert wait_for_job(job_id) == ("FAILED", 0), log_path.read_text()


def test_pack_and_evaluate_run_as_jobs(manifest, cohort, uninterrupted_run, tmp_path):
    pack_job_id, _ = submit_job("pack", manifest, "--out", SHELL_SPECIAL_NAME, "--size", 72)
    assert wait_for_job(pack_job_id) == ("COMPLETED", 0)
    evaluate_job_id, log_path = submit_job(
        "evaluate", uninterrupted_run, "--data", SHELL_SPECIAL_NAME
    )
    assert wait_for_job(evaluate_job_id) == ("COMPLETED", 0)
    assert "all images" in log_path.read_text()
    assert (uninterrupted_run / "eval/test/predictions.csv").exists()


def test_study_array_tasks_requeue_and_the_last_task_writes_the_report(manifest, tmp_path):
    invoke_cli("pack", manifest, "--out", "cohort", "--size", 32, "--folds", 2)
    size_overrides = ["data.path=cohort", "data.image_size=32", "train.steps=10", "out=study"]
    study_overrides = ["study.methods=[paired]", "study.seeds=2", "study.workers=2"]
    job_id, log_path = submit_job(
        "study",
        SMOKE_CONFIG_PATH,
        *size_overrides,
        *study_overrides,
        "train.freeze=[snapshot.backbone, temporal.backbone]",
    )
    wait_until(lambda: count_logged_steps(tmp_path / "study/runs/paired-fold0-seed0"))
    run_slurm_command("scancel", "--signal=USR2", f"{job_id}_1")
    outcomes = [wait_for_job(f"{job_id}_{task}") for task in (0, 1)]
    assert outcomes == [("COMPLETED", 0), ("COMPLETED", 1)], log_path.read_text()
    assert len(list(tmp_path.glob("study/predictions/*.npz"))) == 16
    assert (tmp_path / "study/study.html").exists()


def test_sweep_array_tasks_train_the_grid_and_the_last_task_links_the_best(cohort, tmp_path):
    overrides = [f"data.path={cohort.location}", "train.steps=2", "out=sweep", "study.workers=2"]
    job_id, log_path = submit_job("sweep", SMOKE_CONFIG_PATH, *overrides, "train.lr=[1e30,1e-3]")
    outcomes = [wait_for_job(f"{job_id}_{task}") for task in (0, 1)]
    assert outcomes == [("COMPLETED", 0)] * 2, log_path.read_text()
    assert (tmp_path / "sweep/best").resolve() == tmp_path / "sweep/trials/train.lr=0.001"
    assert "diverged" in (tmp_path / "sweep/sweep.csv").read_text()


def test_accelerate_sbatch_script_requeues_and_resumes(
    settings, uninterrupted_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("RANKS_PER_NODE", "2")
    script = [
        REPOSITORY_ROOT / "slurm/accelerate.sbatch",
        "train",
        SMOKE_CONFIG_PATH,
        *settings,
        f"out={SHELL_SPECIAL_NAME}",
    ]
    job_id = run_slurm_command("sbatch", "--parsable", "--cpus-per-task=2", "--output=log", *script)
    wait_until(lambda: count_logged_steps(tmp_path / SHELL_SPECIAL_NAME) >= 2)
    run_slurm_command("scancel", "--batch", "--signal=USR2", job_id)
    assert wait_for_job(job_id) == ("COMPLETED", 1), (tmp_path / "log").read_text()
    assert "Resuming after step" in (tmp_path / "log").read_text()
    assert_runs_equal(tmp_path / SHELL_SPECIAL_NAME, uninterrupted_run)
