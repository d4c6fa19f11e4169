"""`check_equivalence`, as the author of a plugin uses it."""

import re
import stat

import pytest

from tests.support import HANG_TIMEOUT_SECONDS, SMOKE_CONFIG_PATH, start_forked_process
from trajdist.errors import TrajdistError
from trajdist.training import equivalence
from trajdist.training.equivalence import check_equivalence

PLUGIN_SOURCE = """
import os

from torch import nn

from trajdist.objectives.alignment import MMDAlignment
from trajdist.registry import ALIGNMENTS, CALLBACKS, ENCODERS


@ENCODERS.register("per_image")
class PerImageEncoder(nn.Sequential):
    def __init__(self, image_size, width=8):
        super().__init__(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, width), nn.Tanh())


@ENCODERS.register("batch_centered")
class BatchCenteredEncoder(PerImageEncoder):
    def forward(self, images):
        if os.environ.get("RANK") == "1":
            raise LookupError("injected failure")
        return super().forward(images - images.mean(dim=0))


@ALIGNMENTS.register("second_moment")
class SecondMomentAlignment(MMDAlignment):
    def compute_features(self, embeddings):
        return embeddings.square()


@CALLBACKS.register("forbidden")
def create_forbidden_callback(*arguments):
    raise AssertionError("the check must not create callbacks")
"""


@pytest.fixture
def overrides(edge_case_cohort, tmp_path):
    (tmp_path / "example_plugin.py").write_text(PLUGIN_SOURCE)
    (tmp_path / "runs").mkdir()
    return {
        "plugins": [tmp_path / "example_plugin.py"],
        "out": tmp_path / "runs/example",
        "data.path": edge_case_cohort.location,
        "data.image_size": 32,
        "snapshot.backbone": "per_image",
        "snapshot.options": {"width": 16},
        "temporal.backbone": "per_image",
        "temporal.dilations": [1],
        "train.batch_size": 4,
    }


@pytest.fixture
def use_forked_commands(monkeypatch):
    """Fork the launches. The test of a plugin that passes starts new interpreters instead."""

    def run_command(command):
        process = start_forked_process(*command)
        output, _ = process.communicate(timeout=HANG_TIMEOUT_SECONDS)
        return process.returncode, output

    monkeypatch.setattr(equivalence, "_run_command", run_command)


@pytest.mark.slow
def test_per_image_plugin_passes_and_leaves_no_files(overrides, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("WORLD_SIZE", "8")  # as if the caller had been started by a launcher
    overrides |= {"plugins": ["example_plugin"], "align.method": "second_moment"}
    overrides |= {"callbacks": ["forbidden"], "log.trackers": ["wandb"], "temporal.dropout": 0.5}
    overrides |= {"train.epochs": 3, "train.precision": "bf16"}
    scratch_modes = []
    run_command = equivalence._run_command

    def record_scratch_mode(command):
        (scratch_directory,) = (tmp_path / "runs").iterdir()
        scratch_modes.append(stat.S_IMODE(scratch_directory.stat().st_mode))
        return run_command(command)

    monkeypatch.setattr(equivalence, "_run_command", record_scratch_mode)
    result = check_equivalence(SMOKE_CONFIG_PATH, overrides, strategies=["ddp", "zero3"])

    assert list(result.errors) == ["micro_batches", "padded_batches", "resumed", "ddp", "zero3"]
    assert max(result.errors.values()) <= result.tolerance == 1e-4
    assert result.errors["resumed"] == 0
    assert scratch_modes == [0o700, 0o700]
    assert not list((tmp_path / "runs").iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("use_forked_commands")
def test_error_names_variants_that_differ_or_fail_to_train(overrides, tmp_path):
    overrides["snapshot.backbone"] = "batch_centered"
    with pytest.raises(TrajdistError) as error:
        check_equivalence(str(SMOKE_CONFIG_PATH), overrides, strategies=["ddp", "zero1"])

    message = str(error.value)
    assert re.findall(r"(\w+) differs", message) == ["micro_batches", "padded_batches"]
    assert "a statistic over the batch" in message
    assert re.search(r"(?s)ddp failed to train on 2 ranks.*LookupError: injected failure", message)
    assert "zero1 was skipped" in message
    assert not list((tmp_path / "runs").iterdir())


@pytest.mark.slow
@pytest.mark.usefixtures("use_forked_commands")
def test_failure_of_the_reference_is_reported_with_its_cause(overrides):
    overrides["align.method"] = "unregistered"
    with pytest.raises(TrajdistError, match=r"(?s)reference failed to train.*is not registered"):
        check_equivalence(SMOKE_CONFIG_PATH, overrides)


def test_killed_process_is_reported_with_its_output_and_exit_code(overrides, monkeypatch):
    monkeypatch.setattr(equivalence, "_run_command", lambda command: (-9, "last output"))
    with pytest.raises(TrajdistError, match=r"last output\s+The launch exited with code -9"):
        check_equivalence(SMOKE_CONFIG_PATH, overrides)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"world_size": 1}, "world_size must be at least 2"),
        ({"steps": 1}, "steps must be at least 2"),
        ({"tolerance": float("nan")}, "tolerance must be at least 0"),
        ({"strategies": "ddp"}, "strategies must be a list"),
        ({"strategies": ["fsdp"]}, "strategies has the unknown name 'fsdp'"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(overrides, arguments, message):
    with pytest.raises(TrajdistError, match=message):
        check_equivalence(SMOKE_CONFIG_PATH, overrides, **arguments)
