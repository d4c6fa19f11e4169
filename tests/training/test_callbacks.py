"""The order and the arguments of callback hooks, and their lack of effect on a run."""

import json
import threading

import pytest
import torch

from tests.support import (
    build_smoke_config,
    copy_as_interrupted_run,
    flatten_weights,
    read_training_metrics,
    train_in_process,
)
from trajdist.artifacts import checkpoints
from trajdist.distributed import collectives
from trajdist.distributed.runtime import open_runtime
from trajdist.errors import TrajdistError
from trajdist.registry import CALLBACKS
from trajdist.training.callbacks import Callback
from trajdist.training.train import run_training
from trajdist.training.train_module import TrainModule
from trajdist.training.trainer import Trainer
from trajdist.utils import interrupts

SETTINGS = {
    "data.image_size": 32,
    "temporal.dropout": 0.3,
    "train.steps": 4,
    "train.batch_size": 4,
    "log.every": 2,
    "validation.every": 4,
    "checkpoint.every": 2,
}


class RecordingCallback(Callback):
    """Records each hook. It also modifies its arguments and advances the global generator."""

    def __init__(self):
        self.events, self.metrics, self.validations = [], [], []

    def record_event(self, name, step):
        assert threading.current_thread() is threading.main_thread()
        torch.rand(1)
        self.events.append(f"{name} {step}")

    def on_train_start(self, context, step):
        self.record_event("start", step)

    def on_step_end(self, context, step):
        self.record_event("step", step)

    def on_metrics(self, context, step, metrics):
        self.record_event("metrics", step)
        self.metrics.append({"step": step, **metrics})
        metrics.clear()

    def on_validation_end(self, context, step, metrics):
        self.record_event("validation", step)
        self.validations.append(metrics.pop("all"))

    def on_checkpoint_end(self, context, step, path):
        self.record_event("checkpoint", step)
        checkpoint = checkpoints.Checkpoint(path)
        assert (checkpoint.find_corruption(), checkpoint.read_model_info().step) == (None, step)

    def on_train_end(self, context, step):
        self.record_event("end", step)
        assert (context.run_directory / "model.safetensors").exists()
        assert step == context.total_steps

    def close(self):
        self.events.append("close")


def train_with_callbacks(config, *callbacks):
    with open_runtime(config.train) as runtime:
        run_training(config, runtime, callbacks=callbacks)
    return config.out


@pytest.fixture(scope="module")
def reference_run(cohort, tmp_path_factory):
    return train_in_process(build_smoke_config(cohort, tmp_path_factory.mktemp("run"), SETTINGS))


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_hooks_run_in_order_and_leave_the_weights_bit_identical(
    cohort, reference_run, tmp_path, monkeypatch, is_asynchronous
):
    first, second = RecordingCallback(), RecordingCallback()
    save_tensors, last_step_started = checkpoints.save_tensors, threading.Event()
    take_step = TrainModule.step

    def save_during_last_step(*arguments):
        assert last_step_started.wait(60)  # it times out if a callback makes saving synchronous
        save_tensors(*arguments)

    def take_step_and_finish_saving(self, batch):
        if self.completed_steps == 3:
            last_step_started.set()
        return take_step(self, batch)

    monkeypatch.setattr(checkpoints, "save_tensors", save_during_last_step)
    monkeypatch.setattr(TrainModule, "step", take_step_and_finish_saving)
    monkeypatch.setattr(TrainModule, "is_asynchronous", is_asynchronous)
    config = build_smoke_config(cohort, tmp_path, SETTINGS | {"checkpoint.keep": 1})
    train_with_callbacks(config, first, second)

    assert first.events == second.events
    assert second.events.index("checkpoint 2") > second.events.index("metrics 4")
    second.events.remove("checkpoint 2")  # the writer decides if it precedes the validation
    assert ", ".join(second.events) == (
        "start 0, step 1, metrics 1, step 2, metrics 2, step 3, step 4, metrics 4, validation 4, "
        "checkpoint 4, end 4, close"
    )
    assert second.metrics == read_training_metrics(tmp_path)
    last_record = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert second.validations == [last_record["validation"]["all"]]
    assert torch.equal(flatten_weights(tmp_path), flatten_weights(reference_run))


def test_a_registered_callback_observes_a_resumed_run(cohort, reference_run, tmp_path, monkeypatch):
    events = []

    class SharedListCallback(RecordingCallback):
        def __init__(self):
            super().__init__()
            self.events = events

    monkeypatch.setitem(CALLBACKS._components, "recorder", SharedListCallback)
    run = copy_as_interrupted_run(reference_run, tmp_path / "run")
    train_in_process(build_smoke_config(cohort, run, SETTINGS | {"callbacks": "recorder"}))
    assert ", ".join(events) == (
        "start 2, step 3, step 4, metrics 4, validation 4, checkpoint 4, end 4, close"
    )
    assert torch.equal(flatten_weights(run), flatten_weights(reference_run))


def test_a_stopped_run_reports_its_checkpoint_but_no_end(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(interrupts, "has_received_stop_signal", lambda: True)
    callback = RecordingCallback()
    with pytest.raises(interrupts.StopSignalInterrupt):
        train_with_callbacks(build_smoke_config(cohort, tmp_path, SETTINGS), callback)
    assert callback.events == ["start 0", "step 1", "metrics 1", "checkpoint 1", "close"]


def test_other_ranks_call_no_hook(cohort, tmp_path, monkeypatch):
    initialize_trainer = Trainer.__init__

    def initialize_as_other_rank(*arguments):
        monkeypatch.setattr(collectives, "is_main_rank", lambda: False)
        initialize_trainer(*arguments)

    monkeypatch.setattr(Trainer, "__init__", initialize_as_other_rank)
    callback = RecordingCallback()
    train_with_callbacks(build_smoke_config(cohort, tmp_path, SETTINGS), callback)
    assert callback.events == []


class ParameterizedCallback(Callback):
    def __init__(self, url):
        self.url = url


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "'absent' is not registered"),
        ("function", "must be a subclass of Callback"),
        ("parameterized", "without arguments.*url"),
    ],
)
def test_an_invalid_callback_is_rejected_before_training(
    cohort, tmp_path, monkeypatch, name, message
):
    monkeypatch.setitem(CALLBACKS._components, "function", print)
    monkeypatch.setitem(CALLBACKS._components, "parameterized", ParameterizedCallback)
    with pytest.raises(TrajdistError, match=message):
        train_in_process(build_smoke_config(cohort, tmp_path / "run", {"callbacks": name}))
    assert not (tmp_path / "run").exists()
