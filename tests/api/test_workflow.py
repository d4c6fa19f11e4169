"""The API's results, and sequences of calls in one process."""

import dataclasses
import gc
import json
import os
import signal
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from accelerate import Accelerator

import trajdist
from tests.support import (
    SMOKE_CONFIG_PATH,
    build_torchrun_command,
    flatten_weights,
    invoke_cli,
    run_forked_process,
)
from trajdist.api.process_state import preserve_process_state
from trajdist.cohort.reader import Cohort
from trajdist.imaging.preprocessing import Preprocessing
from trajdist.ingest.options import PackOptions
from trajdist.utils.interrupts import STOP_SIGNALS

SMALL_RUN_OVERRIDES = {"data.image_size": 32, "train.steps": 2, "data.workers": 0}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_small_run(cohort, out, overrides=None, **options):
    overrides = SMALL_RUN_OVERRIDES | {"data.path": cohort.location, "out": out} | (overrides or {})
    return trajdist.train(SMOKE_CONFIG_PATH, overrides, **options)


def read_process_state():
    return {
        "rng": torch.get_rng_state().tolist(),
        "determinism": torch.get_deterministic_debug_mode(),
        "gradients": torch.is_grad_enabled(),
        "signal_handlers": [signal.getsignal(number) for number in STOP_SIGNALS],
        "garbage_collection": gc.isenabled(),
        "deepspeed": os.environ.get("ACCELERATE_USE_DEEPSPEED"),
    }


@pytest.mark.slow
def test_results_of_each_function_are_accepted_by_the_next(manifest, tmp_path):
    table = pd.read_csv(manifest)
    cohort = trajdist.pack(table, "cohorts/mine", images=f"{manifest.parent}/", size=np.int64(32))
    assert cohort.summary["images"] == len(table)
    assert trajdist.inspect(cohort).contact_sheet == tmp_path / "cohorts/mine/contact-sheet.png"

    overrides = {"data.path": cohort, "out": Path("runs/a"), "train.freeze": ["temporal.backbone"]}
    run = trajdist.train(SMOKE_CONFIG_PATH, overrides=SMALL_RUN_OVERRIDES | overrides)
    assert Path(run) == Path(str(run)) == tmp_path / "runs/a"
    assert list(run.config.train.freeze) == ["temporal.backbone"]

    results = trajdist.evaluate(run, data=cohort, report=False)
    stored_metrics = json.loads((tmp_path / "runs/a/eval/test/metrics.json").read_text())
    assert results.metrics["all"] == stored_metrics["all"]
    assert len(results.predictions) == cohort.summary["splits"]["test"]["images"]

    image_path = manifest.parent / table["image"][0]
    (probability,) = trajdist.predict(run, image_path).select_dtypes(float).iloc[:, -1]
    assert probability == pytest.approx(trajdist.load(run, device="cpu")(image_path))


@pytest.mark.slow
def test_data_frames_give_the_same_cohort_as_the_file(manifest, cohort):
    table = pd.read_csv(manifest)
    info = trajdist.pack(
        table.drop(columns="label"),
        "cohort",
        labels=table[["image", "label"]],
        images=manifest.parent,
        size=cohort.header.size,
    )
    assert Cohort(info.location).fingerprint == cohort.fingerprint


def test_dry_run_returns_a_summary_that_is_not_a_path(manifest, tmp_path):
    info = trajdist.pack(manifest, "cohort", dry_run=True, label="label", where=["time=0"])
    assert info.summary == trajdist.pack(manifest, dry_run=True, where="time=0").summary
    assert not list(tmp_path.iterdir())
    with pytest.raises(trajdist.TrajdistError, match="dry_run was set"):
        trajdist.inspect(info)


@pytest.mark.parametrize(
    ("name", "implementation", "options_index"),
    [("pack", "pack.pack_cohort", 2), ("index", "index_shards.index_shards", 1)],
)
def test_every_option_reaches_pack_options(monkeypatch, name, implementation, options_index):
    function = getattr(trajdist, name).__wrapped__  # without validation, any value is accepted
    field_names = {field.name for field in dataclasses.fields(PackOptions)}
    options = {key: key for key in function.__kwdefaults__ if key in field_names - {"horizon"}}
    other_names = {"size", "dry_run", "overwrite", "config", "like", *Preprocessing.model_fields}
    assert function.__kwdefaults__.keys() - field_names <= other_names
    stub = Mock(side_effect=InterruptedError)
    monkeypatch.setattr(f"trajdist.ingest.{implementation}", stub)
    with pytest.raises(InterruptedError):
        function("source", **options, **({"out": "out"} if name == "pack" else {}))
    for key in options:
        value = getattr(stub.call_args.args[options_index], key)
        assert value in (
            key,
            [key],
            Path(key),
            [Path(key)],
        )


def test_predict_passes_the_embeddings_path(monkeypatch):
    run_prediction = Mock(return_value=pd.DataFrame())
    monkeypatch.setattr("trajdist.inference.predict.run_prediction", run_prediction)
    invoke_cli("predict", "run", "image.png", "--embeddings", "e.parquet", "--time", "day")
    assert run_prediction.call_args.kwargs["embeddings_path"] == Path("e.parquet")
    assert run_prediction.call_args.kwargs["manifest_options"] == {"time": "day"}


@pytest.mark.slow
def test_calls_are_independent_and_restore_the_callers_state(cohort):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
    with torch.no_grad():
        expected_state = read_process_state()
        first_run = train_small_run(cohort, "first")
        train_small_run(cohort, "bf16", {"train.precision": "bf16", "train.deterministic": True})
        trajdist.evaluate(first_run, report=False)
        with pytest.raises(trajdist.TrajdistError, match="timm has no backbone"):
            train_small_run(cohort, "failed", {"snapshot.backbone": "absent"})
        last_run = train_small_run(cohort, "last")
        assert read_process_state() == expected_state
    assert torch.equal(flatten_weights(first_run.path), flatten_weights(last_run.path))
    assert (accelerator.mixed_precision, accelerator.gradient_accumulation_steps) == ("bf16", 4)


@pytest.mark.parametrize("interface", ["default", "legacy", "fp32_precision"])
def test_tf32_flags_are_restored(interface):
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn

    def read_flags():
        flags = [matmul.fp32_precision, cudnn.conv.fp32_precision]
        if interface != "fp32_precision":  # PyTorch rejects a mix of the two interfaces
            flags += [torch.get_float32_matmul_precision(), cudnn.allow_tf32]
        return flags

    with preserve_process_state():
        if interface == "legacy":
            torch.set_float32_matmul_precision("medium")
        elif interface == "fp32_precision":
            matmul.fp32_precision, cudnn.conv.fp32_precision = "tf32", "ieee"
        expected_flags = read_flags()
        with preserve_process_state():
            matmul.allow_tf32 = cudnn.allow_tf32 = False  # as scoring on a GPU does
        assert read_flags() == expected_flags


def test_train_passes_its_callbacks_to_the_training_loop(cohort, monkeypatch):
    run_training, callback = Mock(), trajdist.Callback()
    monkeypatch.setattr("trajdist.training.train.run_training", run_training)
    for callbacks in (callback, [callback]):
        train_small_run(cohort, "run", callbacks=callbacks)
        assert run_training.call_args.kwargs["callbacks"] == [callback]


@pytest.mark.parametrize("overrides", [{"data.path": "."}, ["data.path=."], "data.path=."])
def test_pretrain_selects_the_pretraining_objective(monkeypatch, overrides):
    monkeypatch.setattr("trajdist.training.train.run_training", Mock())
    assert trajdist.pretrain(SMOKE_CONFIG_PATH, overrides).config.objective == "pretraining"


@pytest.mark.slow
def test_train_with_test_returns_estimates_and_writes_nothing(cohort, tmp_path):
    result = train_small_run(cohort, "run", test=True)
    assert isinstance(result, trajdist.DryRunResult)
    assert result.estimated_seconds > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_one_script_trains_and_evaluates_repeatedly_on_two_ranks(cohort, tmp_path):
    overrides = SMALL_RUN_OVERRIDES | {"data.path": cohort.location}
    script_path = Path(__file__).with_name("two_rank_script.py")
    run_forked_process(
        *build_torchrun_command(2), script_path, SMOKE_CONFIG_PATH, json.dumps(overrides)
    )

    rank_results = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert rank_results[0] == rank_results[1]
    assert [result["timeout_minutes"] for result in rank_results[0]] == [3, 4]
    for result in rank_results[0]:
        log_text = (tmp_path / f"{result['strategy']}.log").read_text()
        assert f"2 × cpu, {result['strategy']}" in log_text
        metrics_path = tmp_path / result["strategy"] / "eval/test/metrics.json"
        assert result["metrics"] == json.loads(metrics_path.read_text())["all"]
