"""Resuming from an existing run directory, in one process."""

import json
import os
import re
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.support import (
    build_smoke_config,
    copy_as_interrupted_run,
    flatten_weights,
    get_shard_path,
    read_training_metrics,
    train_in_process,
)
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import read_model_info, read_weights
from trajdist.cohort.reader import Cohort
from trajdist.cohort.storage import CohortStore
from trajdist.data.planner import BatchPlanner
from trajdist.errors import TrajdistError
from trajdist.objectives.joint import JointObjective
from trajdist.training.optimizer import compute_lr_factor
from trajdist.training.setup import resolve_training_data
from trajdist.training.train_module import TrainModule
from trajdist.utils import interrupts


def list_checkpoint_steps(run):
    return [
        checkpoint.read_model_info().step
        for checkpoint in RunDirectory(run).checkpoint_manager.list_checkpoints()
    ]


def read_validation_records(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if "validation" in line]


@pytest.fixture
def unfinished_run(finished_run, tmp_path):
    """A run with checkpoints at steps 10 and 20, but without its last weights."""
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "model.safetensors").unlink()
    return run


@pytest.fixture
def signal_handlers(monkeypatch):
    monkeypatch.setattr(interrupts, "_received_signals", [])
    previous_handlers = {
        signal_number: signal.getsignal(signal_number) for signal_number in interrupts.STOP_SIGNALS
    }
    interrupts.install_signal_handlers()
    yield
    for signal_number, handler in previous_handlers.items():
        signal.signal(signal_number, handler)


@pytest.mark.parametrize(
    ("name", "corrupt_file"),
    [
        ("optimizer.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops")),
        ("model.safetensors", lambda path: os.truncate(path, 100)),
        ("state.json", os.remove),
    ],
)
@pytest.mark.slow
def test_a_corrupt_checkpoint_falls_back_to_the_previous_one(
    unfinished_run, finished_run, cohort, capsys, name, corrupt_file
):
    corrupt_file(unfinished_run / "checkpoints/step-000000020" / name)
    train_in_process(build_smoke_config(cohort, unfinished_run))
    warnings = capsys.readouterr().err
    assert re.search("is corrupt", warnings)
    assert "Falling back to step-000000010" in warnings
    assert torch.equal(flatten_weights(unfinished_run), flatten_weights(finished_run))
    assert list_checkpoint_steps(unfinished_run) == [10, 20]


@pytest.mark.parametrize(
    ("state", "message"),
    [("{", "every checkpoint is corrupt"), ('{"format_version": 2}', "version 2")],
)
def test_unusable_checkpoints_raise_instead_of_restarting(unfinished_run, cohort, state, message):
    for path in unfinished_run.glob("checkpoints/*/state.json"):
        path.write_text(state)
    with pytest.raises(TrajdistError, match=message):
        train_in_process(build_smoke_config(cohort, unfinished_run))
    assert len(read_training_metrics(unfinished_run)) == 20


@pytest.mark.parametrize("name", ["best.safetensors", "model.safetensors", "metrics.jsonl"])
def test_corrupt_weights_or_metrics_do_not_prevent_resuming(
    finished_run, cohort, tmp_path, capsys, name
):
    run = shutil.copytree(finished_run, tmp_path / "run")
    with (run / name).open("r+b") as file:
        file.seek(-2000, os.SEEK_END)
        file.write(b"\xff" * 40)
    train_in_process(build_smoke_config(cohort, run, {"train.steps": 21}))
    assert re.search(f"{name} is corrupt", capsys.readouterr().err)
    assert read_training_metrics(run)[-1]["step"] == 21
    assert read_weights(run / "best.safetensors")


def test_a_finished_run_without_checkpoints_cannot_be_extended(finished_run, cohort, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("step-*"))
    with pytest.raises(TrajdistError, match="no checkpoint left"):
        train_in_process(build_smoke_config(cohort, run, {"train.steps": 21}))


def test_resuming_reads_no_consumed_data(cohort, tmp_path):
    cohort_copy = Cohort(shutil.copytree(cohort.location, tmp_path / "cohort"))
    settings = {"train.steps": 4, "checkpoint.every": 3}
    config = build_smoke_config(cohort_copy, tmp_path / "whole", settings)
    resumed_run = copy_as_interrupted_run(train_in_process(config), tmp_path / "resumed")
    planner = BatchPlanner(resolve_training_data(config, [cohort_copy]), config, 0, 1)
    with get_shard_path(cohort_copy).open("r+b") as shard:
        for plan in planner.plan_training_steps(range(3)):
            for row in plan.cohort_slices[0].selection.rows:
                os.pwrite(shard.fileno(), b"consumed", cohort_copy.byte_offsets[row])
    train_in_process(build_smoke_config(cohort_copy, resumed_run, settings))
    assert torch.equal(flatten_weights(resumed_run), flatten_weights(config.out))


def test_dropout_resumes_exactly(cohort, tmp_path):
    settings = {
        "train.steps": 4,
        "checkpoint.every": 2,
        "temporal.dropout": 0.3,
        "snapshot.drop_path": 0.3,
    }
    uninterrupted_run = train_in_process(build_smoke_config(cohort, tmp_path / "whole", settings))
    resumed_run = train_in_process(
        build_smoke_config(
            cohort, copy_as_interrupted_run(uninterrupted_run, tmp_path / "resumed"), settings
        )
    )
    assert torch.equal(flatten_weights(resumed_run), flatten_weights(uninterrupted_run))


def test_an_extended_run_continues_on_the_longer_schedule(finished_run, cohort, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    train_in_process(build_smoke_config(cohort, run, {"train.steps": 24}))
    lines = read_training_metrics(run)
    assert lines[:20] == read_training_metrics(finished_run)
    assert [line["lr"] for line in lines[20:]] == [
        1e-3 * compute_lr_factor(step, 24, 0.1) for step in range(21, 25)
    ]
    assert read_model_info(run / "model.safetensors").step == 24
    with pytest.raises(TrajdistError, match=r"train\.steps was 24 and is now 22"):
        train_in_process(build_smoke_config(cohort, run, {"train.steps": 22}))


@pytest.mark.parametrize(("signal_step", "expected_step"), [(4, 5), (6, 7), (7, 7)])
def test_an_asynchronous_run_stops_at_most_one_step_after_a_signal(
    signal_handlers, finished_run, cohort, tmp_path, monkeypatch, signal_step, expected_step
):
    """As on a GPU, where a step's flags and terms are read while the next step runs."""
    original = TrainModule.step

    def signal_at_step(self, batch):
        if self.completed_steps + 1 == signal_step:
            signal.raise_signal(signal.SIGUSR2)
        return original(self, batch)

    monkeypatch.setattr(TrainModule, "is_asynchronous", True)
    monkeypatch.setattr(TrainModule, "step", signal_at_step)
    with pytest.raises(interrupts.StopSignalInterrupt, match=f"step {expected_step}"):
        train_in_process(build_smoke_config(cohort, tmp_path, {"checkpoint.every": 7}))
    assert list_checkpoint_steps(tmp_path) == [expected_step]
    actual, expected = (
        [record["loss"] for record in read_training_metrics(run)]
        for run in (tmp_path, finished_run)
    )
    assert actual == expected[:expected_step]


def test_checkpoint_minutes_triggers_saves(cohort, tmp_path):
    settings = {"train.steps": 3, "checkpoint.minutes": 1e-6, "checkpoint.keep": 9}
    run = train_in_process(build_smoke_config(cohort, tmp_path, settings))
    assert list_checkpoint_steps(run) == [1, 2, 3]


@pytest.mark.parametrize("method", ["step", "load_evaluation_batches"])
@pytest.mark.slow
def test_a_signal_interrupts_validation_and_resuming_repeats_it(
    signal_handlers, finished_run, cohort, tmp_path, method
):
    original = getattr(TrainModule, method)

    def call_and_signal(self, *arguments):
        result = original(self, *arguments)
        if self.completed_steps == 10:
            signal.raise_signal(signal.SIGUSR2)
        return result

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(interrupts.StopSignalInterrupt, match="step 10"),
    ):
        patch.setattr(TrainModule, method, call_and_signal)
        train_in_process(build_smoke_config(cohort, tmp_path, {"checkpoint.every": 7}))
    assert (list_checkpoint_steps(tmp_path), read_validation_records(tmp_path)) == ([7, 10], [])

    interrupts._received_signals.clear()
    train_in_process(build_smoke_config(cohort, tmp_path))
    assert read_validation_records(tmp_path) == read_validation_records(finished_run)
    best, expected = (load_file(run / "best.safetensors") for run in (tmp_path, finished_run))
    assert torch.equal(flatten_weights(best), flatten_weights(expected))


@pytest.mark.slow
def test_a_staged_copy_is_read_and_then_removed(finished_run, cohort, tmp_path, monkeypatch):
    (stage_directory := tmp_path / "disk").mkdir()
    monkeypatch.setenv("NODE_DISK", str(stage_directory))
    read_locations, original = set(), CohortStore.read_range
    monkeypatch.setattr(
        CohortStore,
        "read_range",
        lambda store, *arguments: read_locations.add(store.location) or original(store, *arguments),
    )
    run = train_in_process(
        build_smoke_config(cohort, tmp_path / "run", {"data.stage": "$NODE_DISK"})
    )
    assert {path.startswith(str(stage_directory)) for path in read_locations} == {True}
    assert list(stage_directory.iterdir()) == []
    assert torch.equal(flatten_weights(run), flatten_weights(finished_run))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda loss: loss + torch.inf, r"the loss \(inf\) or the gradient of step 11"),
        (lambda loss: loss + (loss - loss.detach()).sqrt(), "or the gradient of step 11"),
        (
            lambda loss: torch.empty(2**60, dtype=torch.uint8),
            r"host ran out.*Set a low train\.micro_batch",
        ),
    ],
)
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_a_failed_step_is_reported_and_not_applied(
    finished_run, cohort, tmp_path, monkeypatch, fault, message, is_asynchronous
):
    monkeypatch.setattr(TrainModule, "is_asynchronous", is_asynchronous)
    run = copy_as_interrupted_run(finished_run, tmp_path / "run")
    compute_losses, models = JointObjective.compute_losses, []

    def compute_faulty_losses(self, outputs, batch, progress):
        terms = compute_losses(self, outputs, batch, progress)
        if batch.global_row_count:
            models.append(self.model)
            terms["loss"] = fault(terms["loss"])
        return terms

    monkeypatch.setattr(JointObjective, "compute_losses", compute_faulty_losses)
    with pytest.raises(TrajdistError, match=message):
        train_in_process(build_smoke_config(cohort, run))
    checkpoint = RunDirectory(run).checkpoint_manager.find_latest_valid()
    assert checkpoint.read_model_info().step == read_training_metrics(run)[-1]["step"] == 10
    assert torch.equal(
        *(flatten_weights(model.state_dict()) for model in (models[0], checkpoint.load_model()))
    )
