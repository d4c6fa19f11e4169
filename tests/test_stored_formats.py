"""Files that a released version wrote must stay readable. `stored/` samples each format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support import REPOSITORY_ROOT, copy_as_interrupted_run, flatten_weights, invoke_cli
from trajdist.artifacts.weights import read_model, read_model_info, read_weights
from trajdist.cohort.reader import Cohort

SAMPLES_DIRECTORY = REPOSITORY_ROOT / "tests/stored"
RUN_PATHS = ["run", "early-warning/run", "pretraining/run"]


@pytest.fixture
def stored_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES_DIRECTORY / "version-1", tmp_path / "copy"))
    return tmp_path / "copy"


def assert_same_table(actual_path, expected_path):
    pd.testing.assert_frame_equal(pd.read_csv(actual_path), pd.read_csv(expected_path), atol=1e-5)


@pytest.mark.parametrize("cohort", ["cohort", "early-warning/cohort", "study/cohort"])
def test_stored_cohort_matches_its_checksums(stored_directory, cohort):
    assert "Checksums match" in invoke_cli("inspect", cohort)


@pytest.mark.parametrize("run", RUN_PATHS)
def test_stored_model_reproduces_its_predictions(stored_directory, run):
    invoke_cli("evaluate", run, "--out", "again")
    expected = pd.read_csv(f"{run}/eval/test/predictions.csv")
    if "probability" in expected:
        expected["positive_class"] = 1
    pd.testing.assert_frame_equal(pd.read_csv("again/predictions.csv"), expected, atol=1e-5)


@pytest.mark.parametrize("run", RUN_PATHS)
def test_stored_checkpoint_resumes_to_the_same_weights(stored_directory, run):
    resumed = copy_as_interrupted_run(stored_directory / run, stored_directory / "resumed")
    assert "Resuming after step 2" in invoke_cli("train", f"{run}/config.yaml", "out=resumed")
    assert flatten_weights(resumed) == pytest.approx(
        flatten_weights(stored_directory / run), abs=1e-5
    )


def test_stored_early_warning_model_reproduces_its_risks(stored_directory):
    invoke_cli("predict", "early-warning/run", "early-warning/histories.csv", "--out", "risks.csv")
    assert_same_table("risks.csv", "early-warning/risks.csv")


def test_stored_pretrained_model_initializes_a_run(stored_directory):
    overrides = ["init.snapshot=pretraining/run", "train.freeze=[snapshot.backbone]"]
    invoke_cli("train", "run/config.yaml", "out=tuned", "train.steps=1", *overrides)
    actual, expected = (
        read_weights(Path(run, "model.safetensors"), "snapshot.backbone.")
        for run in ("tuned", "pretraining/run")
    )
    assert flatten_weights(actual).tolist() == flatten_weights(expected).tolist()


def test_stored_study_resumes_to_the_same_results(stored_directory):
    study = stored_directory / "study/study"
    expected_results = json.loads((study / "study.json").read_text())
    predictions_path = study / "predictions/linear-fold1-seed1.npz"
    expected_path = predictions_path.rename(stored_directory / "expected.npz")

    output = invoke_cli("study", study / "study.yaml")

    assert "1 of the study's 12 runs remain" in output
    with np.load(predictions_path) as actual, np.load(expected_path) as expected:
        for key in expected:
            np.testing.assert_allclose(actual[key], expected[key], atol=1e-5)
    results = json.loads((study / "study.json").read_text())
    assert results["verdicts"] == expected_results["verdicts"]
    for arm, scores in expected_results["arms"].items():
        assert results["arms"][arm]["mean"] == pytest.approx(scores["mean"])


@pytest.mark.parametrize("path", ["version-1", "version-2/knees", "version-2/volumes"])
def test_stored_cohort_has_the_fingerprint_that_its_model_recorded(path):
    cohort = Cohort(SAMPLES_DIRECTORY / path / "cohort")
    assert (
        cohort.fingerprint
        in read_model_info(SAMPLES_DIRECTORY / path / "run/best.safetensors").cohorts
    )


@pytest.mark.parametrize("name", ["knees", "volumes", "features"])
def test_version_2_model_reproduces_its_predictions(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES_DIRECTORY / "version-2" / name, tmp_path / "copy"))
    assert "Checksums match" in invoke_cli("inspect", "cohort")
    invoke_cli("evaluate", "run", "--out", "again")
    assert_same_table("again/predictions.csv", "run/eval/test/predictions.csv")


def test_version_3_model_reproduces_the_features_of_its_adapters():
    backbone = read_model(SAMPLES_DIRECTORY / "version-3/lora.safetensors").snapshot.backbone
    features = backbone(torch.linspace(0, 1, 32 * 32).view(1, 1, 32, 32))
    assert features[0, :3].tolist() == pytest.approx([-0.417435, -1.196767, -1.2245], abs=1e-4)
