"""The padded and the captured step against the unpadded eager one, in one process."""

import re
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from tests.support import (
    build_smoke_config,
    build_train_module_and_batch,
    flatten_weights,
    read_training_metrics,
    train_in_process,
)
from tests.training.recording import use_recordings
from tests.training.settings import (
    COMMON_SETTINGS,
    OBJECTIVES,
    OPTIMIZER_SETTINGS,
    STEPS,
    TOLERANCE,
)
from trajdist.data import buckets
from trajdist.errors import TrajdistError
from trajdist.objectives.joint import JointObjective
from trajdist.training import graph_verification
from trajdist.training.cuda_graphs import translate_cuda_errors

# The equivalence tests capture the others on several ranks.
CASES = ["joint", "kernel", "conditional", "paired", "ordinal", "regression", *OBJECTIVES[:4]]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Train through CUDA graphs or, on a CPU, through recordings."""
    monkeypatch.setattr(buckets, "BUCKET_COUNT", 2)  # so that one graph serves several steps
    monkeypatch.setenv("ACCELERATE_USE_CPU", str(request.param == "cpu"))
    with ExitStack() as stack:
        if request.param == "cpu":
            use_recordings(stack)
        yield request.param


def get_weights(train_module):
    return flatten_weights(train_module.objective.model.state_dict())


def train_steps(cohort, settings, step_count=STEPS):
    """Return the TrainModule, its weight update, each step's terms and each batch's shape."""
    train_module, _ = build_train_module_and_batch(
        cohort, COMMON_SETTINGS | OPTIMIZER_SETTINGS["sgd"] | settings
    )
    initial_weights = get_weights(train_module)
    terms, shapes = [], []
    for batch in train_module.load_training_batches(range(step_count)):
        terms.append({name: float(term) for name, term in train_module.step(batch).items()})
        shapes.append(batch.shape)
    update = get_weights(train_module) - initial_weights
    return train_module, update, terms, shapes


def assert_matches_unpadded(cohort, settings, overrides=None, tolerance=TOLERANCE["sgd"]):
    train_module, update, terms, shapes = train_steps(cohort, settings | (overrides or {}))
    _, expected_update, expected_terms, unpadded_shapes = train_steps(
        cohort, settings | {"train.cuda_graphs": False}
    )
    assert not any(unpadded_shapes)
    assert (update - expected_update).norm() < tolerance * expected_update.norm()
    for actual, expected in zip(terms, expected_terms, strict=True):
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-6)
    return train_module, shapes


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_replayed_steps_match_unpadded_steps(
    device, edge_case_cohort, objective_settings, task_settings, name
):
    settings = ({"joint": {}} | objective_settings | task_settings)[name]
    train_module, shapes = assert_matches_unpadded(edge_case_cohort, settings)
    assert train_module.execution_plan.uses_cuda_graphs
    assert set(shapes) <= set(train_module.captured_steps)
    assert len(set(shapes)) < len(shapes)


def test_a_step_that_fits_no_bucket_runs_eagerly(device, edge_case_cohort, monkeypatch):
    monkeypatch.setattr(buckets, "SAMPLED_STEP_COUNT", 1)
    monkeypatch.setattr(buckets, "OVERFLOW_BUCKET_SCALE", 1)
    settings = {"objective": "pretraining", "train.batch_size": 2}
    _, shapes = assert_matches_unpadded(edge_case_cohort, settings)
    assert {shape is None for shape in shapes} == {True, False}


def test_a_replay_uses_the_dropout_masks_of_its_step(device, edge_case_cohort):
    settings = {"temporal.dropout": 0.3, "snapshot.drop_path": 0.3, "train.pad_batches": True}
    train_module, update, *_ = train_steps(edge_case_cohort, settings)
    _, expected, *_ = train_steps(edge_case_cohort, settings | {"train.cuda_graphs": False})
    assert train_module.execution_plan.uses_cuda_graphs
    assert (update - expected).norm() < TOLERANCE["sgd"] * expected.norm()


def test_padding_is_not_counted_as_throughput(edge_case_cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "trajdist.training.throughput.time", SimpleNamespace(perf_counter=count().__next__)
    )
    throughputs = []
    for is_padded in (False, True):
        settings = COMMON_SETTINGS | {"train.pad_batches": is_padded}
        run = train_in_process(
            build_smoke_config(edge_case_cohort, tmp_path / str(is_padded), settings)
        )
        throughputs.append([line["images_per_s"] for line in read_training_metrics(run)])
    assert throughputs[0] == throughputs[1]


@pytest.mark.parametrize(
    ("settings", "description"),
    [
        ({"train.micro_batch": 1, "train.batch_size": 9}, "several micro-batches"),
        ({"train.activation_checkpointing": True}, "activation_checkpointing cannot be captured"),
    ],
)
def test_the_reason_for_eager_steps_is_stated(device, edge_case_cohort, settings, description):
    train_module, batch = build_train_module_and_batch(edge_case_cohort, settings)
    assert str(train_module.execution_plan).startswith("eager steps, because")
    assert description in str(train_module.execution_plan)
    assert batch.shape is None


def test_only_steps_too_large_for_the_graphs_memory_run_eagerly(
    device, edge_case_cohort, monkeypatch
):
    monkeypatch.setattr("trajdist.training.train_module.estimate_micro_batch_size", lambda *_: 12)
    train_module, shapes = assert_matches_unpadded(edge_case_cohort, {})
    assert max(shape.image_count for shape in train_module.captured_steps) <= 9
    assert {shape is None for shape in shapes} == {True, False}


def inject_loss_fault(monkeypatch, fault):
    """Make the joint loss `fault(loss, call_index)`."""
    original, calls = JointObjective.compute_losses, count()

    def compute_faulty_losses(self, *arguments):
        terms = original(self, *arguments)
        return terms | {"loss": fault(terms["loss"], next(calls))}

    monkeypatch.setattr(JointObjective, "compute_losses", compute_faulty_losses)


def fail_in_backward(loss):
    loss.register_hook(lambda _: 1 / 0)
    return loss


def invalidate_capture(loss):
    torch.cuda.synchronize() if loss.is_cuda else loss.item()
    return loss


CAPTURE_FAULTS = {
    "constant": (lambda loss: loss + 1, "loss is .* in the graph"),
    "gradient": (lambda loss: 2 * loss.detach() - loss, "gradient has a relative error of 2"),
    "nan": (lambda loss: loss * torch.nan, "loss is nan"),
    "host_read": (lambda loss: loss + 0 * loss.item(), "capture failed with RuntimeError"),
    "backward": (fail_in_backward, "capture failed with ZeroDivisionError"),
    "invalidated": (invalidate_capture, "capture failed with"),
}


@pytest.mark.parametrize("name", CAPTURE_FAULTS)
@pytest.mark.slow
def test_failed_verification_falls_back_to_eager_steps_with_unchanged_state(
    device, edge_case_cohort, monkeypatch, capsys, name
):
    fault, message = CAPTURE_FAULTS[name]
    second_capture_index = 3  # each bucket has an eager call, and then a captured one
    inject_loss_fault(
        monkeypatch,
        lambda loss, call_index: fault(loss) if call_index == second_capture_index else loss,
    )
    settings = OPTIMIZER_SETTINGS["adamw"] | {"temporal.dropout": 0.3}
    train_module, shapes = assert_matches_unpadded(
        edge_case_cohort, settings, tolerance=TOLERANCE["adamw"]
    )
    (warning,) = capsys.readouterr().err.splitlines()
    assert re.search(f"without CUDA graphs: .*{message}", warning)
    assert not (
        train_module.execution_plan.uses_cuda_graphs or train_module.captured_steps or any(shapes)
    )


def test_verification_detects_a_captured_learning_rate(
    device, edge_case_cohort, monkeypatch, capsys
):
    def set_python_lr(optimizer, factor):
        for group in optimizer.param_groups:
            group["lr"] = group["peak_lr"] * factor

    monkeypatch.setattr(graph_verification, "set_lr", set_python_lr)
    assert_matches_unpadded(edge_case_cohort, {})
    assert "the update's norm is" in capsys.readouterr().err


@pytest.mark.parametrize("optimizer", OPTIMIZER_SETTINGS)
def test_a_replay_never_applies_a_non_finite_update(device, edge_case_cohort, optimizer):
    train_module, batch = build_train_module_and_batch(
        edge_case_cohort, OPTIMIZER_SETTINGS[optimizer]
    )
    weights = get_weights(train_module)
    batch.patient_weights.fill_(torch.nan)
    with pytest.raises(TrajdistError, match="step 1 is not finite"):
        train_module.step(batch)
        train_module.check_steps_finite()
    assert batch.shape in train_module.captured_steps
    assert torch.equal(get_weights(train_module), weights)
    assert not any(state.any() for state in train_module.strategy.gather_optimizer_state().values())


def test_a_later_cuda_error_names_the_setting(device, edge_case_cohort, tmp_path, monkeypatch):
    def raise_cuda_error(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr("trajdist.training.trainer.Trainer.run_validation", raise_cuda_error)
    with pytest.raises(TrajdistError, match=r"(?s)train\.cuda_graphs=false.*illegal memory access"):
        train_in_process(build_smoke_config(edge_case_cohort, tmp_path, {"train.steps": 1}))


@pytest.mark.parametrize(
    "message",
    [
        "CUDA driver error: an illegal memory access was encountered",
        "Triton Error [CUDA]: an illegal memory access was encountered",
        "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED",
        "NCCL error in: NCCLUtils.cpp:77, unhandled cuda error",
    ],
)
def test_a_cuda_error_from_any_library_names_the_setting(message):
    with (
        pytest.raises(TrajdistError, match=rf"(?s)cuda_graphs=false.*{re.escape(message)}"),
        translate_cuda_errors(),
    ):
        raise RuntimeError(message)


def test_an_error_that_is_not_from_cuda_is_not_attributed_to_the_graphs():
    with pytest.raises(RuntimeError, match=r"^DataLoader timed out"), translate_cuda_errors():
        raise RuntimeError("DataLoader timed out after 60 seconds")


@pytest.mark.gpu
def test_steps_do_not_synchronize_with_the_host(cohort, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "false")
    train_module, batch = build_train_module_and_batch(cohort, {})
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            train_module.step(batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.shape in train_module.captured_steps
