"""Comparisons of runs, and their evaluation as an ensemble."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

import trajdist
from tests.support import invoke_cli
from trajdist.errors import TrajdistError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def runs(train_run):
    """Two runs with the same validation split."""
    return [train_run("first"), train_run("second", {"seed": 1, "train.lr": 0.002})]


@pytest.fixture(scope="module")
def fold_runs(train_run):
    return [train_run(f"fold{fold}", {"data.fold": fold}) for fold in range(2)]


def predict_split(run, output_directory, split="test"):
    result = trajdist.evaluate(run, split=split, out=output_directory, report=False)
    return result.predictions.dropna(subset="label").reset_index(drop=True)


def test_paired_intervals_match_a_plain_bootstrap(runs, tmp_path):
    output = invoke_cli("compare", *runs, "--out", tmp_path)
    results = json.loads((tmp_path / "comparison.json").read_text())
    first, second = (predict_split(run, tmp_path / run.name) for run in runs)
    labels, (patients, names) = first["label"] == "yes", pd.factorize(first["patient"])
    draws = np.random.default_rng(0).integers(len(names), size=(1000, len(names)))
    weights = np.stack([np.bincount(draw, minlength=len(names))[patients] for draw in draws])
    positive_weights, negative_weights = weights[:, labels], weights[:, ~labels]

    def count_ordered_pairs(table):
        scores = table["probability"].to_numpy()
        is_ordered = scores[labels, None] > scores[~labels]
        return np.einsum("rp,pn,rn->r", positive_weights, is_ordered, negative_weights)

    pair_counts = positive_weights.sum(axis=1) * negative_weights.sum(axis=1)
    differences = (count_ordered_pairs(second) - count_ordered_pairs(first)) / pair_counts
    first_auroc, second_auroc = (roc_auc_score(labels, t["probability"]) for t in (first, second))
    (pair,) = results["differences"]
    assert (pair["run"], pair["reference"]) == ("second", "first")
    assert results["runs"]["first"]["metrics"]["auroc"]["value"] == pytest.approx(first_auroc)
    assert pair["metrics"]["auroc"]["value"] == pytest.approx(second_auroc - first_auroc)
    expected_interval = np.quantile(differences, [0.025, 0.975])
    assert pair["metrics"]["auroc"]["interval"] == pytest.approx(expected_interval)
    assert results["runs"]["second"]["settings"] == {"seed": "1", "train.lr": "0.002"}
    for text in (output, (tmp_path / "comparison.html").read_text().replace("<span>", "")):
        assert "variation between training seeds" in text
        assert f"{second_auroc - first_auroc:+.3f} ({expected_interval[0]:+.3f} to" in text
    assert (tmp_path / "comparison-files/paired-differences.svg").is_file()
    assert str(tmp_path.parent) not in json.dumps(results)


def test_saved_outputs_are_reused_only_for_the_same_weights(runs, tmp_path):
    copies = [shutil.copytree(run, tmp_path / run.name / "run") for run in runs]
    for copy in copies:
        invoke_cli("evaluate", copy)
    output = invoke_cli("compare", *copies)
    assert "Scoring" not in output and "second/run − first/run" in output
    shutil.copy(runs[0] / "best.safetensors", copies[1])
    result = trajdist.compare(copies, population="first")
    (pair,) = result.metrics["differences"]
    assert pair["metrics"]["auroc"]["value"] == 0


def test_invalid_comparisons_name_their_cause(runs, fold_runs, tmp_path):
    (tmp_path / "comparison.json").write_text("{}")
    for arguments, options, message in [
        (runs[:1], {}, "2 to 32 runs"),
        ([runs[0], runs[0]], {}, "given twice"),
        (fold_runs, {"split": "val"}, "share no labelled patient in the val split"),
        (runs, {"out": tmp_path}, "comparison.json exists"),
    ]:
        with pytest.raises(TrajdistError, match=message):
            trajdist.compare(arguments, **options)


def test_a_comparison_omits_and_counts_samples_that_one_run_trained_on(runs, fold_runs, tmp_path):
    pair = [runs[0], fold_runs[0]]
    results = trajdist.compare(pair, split="val", out=tmp_path).metrics
    first, second = (set(predict_split(run, tmp_path / run.name, "val")["image"]) for run in pair)
    assert results["counts"]["samples"] == len(first & second)
    assert f"{len(first ^ second)} labelled samples are omitted" in " ".join(results["notes"])


def test_an_ensemble_averages_probabilities_and_selects_its_own_threshold(runs, tmp_path):
    result = trajdist.evaluate(runs)
    members = [predict_split(run, tmp_path)["probability"] for run in runs]
    actual = result.predictions.dropna(subset="label")["probability"]
    np.testing.assert_allclose(actual, np.mean(members, axis=0))
    assert result.output_directory.name.startswith("ensemble-")
    assert "ensemble that averages" in (result.output_directory / "report.html").read_text()

    first, second = (predict_split(run, tmp_path, "val") for run in runs)
    scores, labels = (first["probability"] + second["probability"]) / 2, first["label"] == "yes"
    false_positive_rates, sensitivities, _ = roc_curve(labels, scores)
    is_flagged = scores >= result.metrics["operating_points"]["yes"]["threshold"]
    youden_index = is_flagged[labels].mean() - is_flagged[~labels].mean()
    assert youden_index == pytest.approx((sensitivities - false_positive_rates).max())
    validation = trajdist.evaluate(runs, split="val", report=False).metrics["operating_points"]
    assert validation["yes"]["threshold"] == result.metrics["operating_points"]["yes"]["threshold"]


def test_an_ensemble_of_folds_has_no_threshold_and_rejects_trained_patients(fold_runs, tmp_path):
    output = invoke_cli("evaluate", *fold_runs, "--out", tmp_path)
    assert json.loads((tmp_path / "metrics.json").read_text())["operating_points"] == {}
    assert "The ensemble has no threshold" in output
    with pytest.raises(TrajdistError, match=r"fold1 was trained on (\d+) of the \1 patients"):
        trajdist.evaluate(fold_runs, split="val")


def test_an_ensemble_rejects_patients_that_a_later_member_trained_on(
    runs, train_run, external_cohort
):
    other_run = train_run("clinic", {"data.path": external_cohort})
    with pytest.raises(TrajdistError, match=r"(?s)clinic: .*was trained on"):
        trajdist.evaluate([runs[0], other_run], data=external_cohort, split="all")


def test_a_missing_training_cohort_is_named_as_the_cause(runs, external_cohort, tmp_path):
    copies = [shutil.copytree(run, tmp_path / run.name) for run in runs]
    for path in [copy / "config.yaml" for copy in copies]:
        path.write_text(path.read_text().replace("/cohort", "/absent"))
    for copy in copies:
        (copy / "provenance.npz").unlink(missing_ok=True)
    output = invoke_cli("evaluate", *copies, "--data", external_cohort)
    assert "no threshold, because its validation split was not found" in output
    assert "--training-data" in invoke_cli("compare", *copies, "--data", external_cohort)
