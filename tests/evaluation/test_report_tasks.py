"""The report of each task other than binary."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import trajdist
from tests.support import (
    build_smoke_config,
    invoke_cli,
    read_example_pack_arguments,
    train_in_process,
)
from trajdist.cohort.reader import Cohort
from trajdist.synthetic.tasks import sample_multitask_series, write_sampled_cohort

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("use_threads")]

CLASS_SECTIONS = {"Discrimination", "Calibration", "Confusion matrix", "Decision curve"}


@pytest.fixture(scope="module")
def evaluate_task(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    manifest_path = write_sampled_cohort(directory, sample_multitask_series, 60, 32, seed=0)
    table = pd.read_csv(manifest_path, dtype=str)
    table["age"] = 30 + pd.factorize(table["patient"])[0]
    table.to_csv(manifest_path, index=False)

    def pack_train_and_evaluate(task):
        options = ["--size", 32, "--test", 0.4, "--keep", "age", *read_example_pack_arguments(task)]
        invoke_cli("pack", manifest_path, "--out", directory / task, *options)
        overrides = {"data.image_size": 32, "train.steps": 1}
        config = build_smoke_config(Cohort(directory / task), directory / f"{task}-run", overrides)
        result = trajdist.evaluate(train_in_process(config))
        page = (result.output_directory / "report.html").read_text()
        assert result.metrics["baseline"]["columns"] == ["age"]
        return result, page, CLASS_SECTIONS.intersection(re.findall("<h2>(.*)</h2>", page))

    return pack_train_and_evaluate


def test_grades_have_a_confusion_matrix_of_the_most_probable_grade(evaluate_task):
    result, page, sections = evaluate_task("ordinal")
    table = result.predictions.dropna(subset="label")
    grades = [name.removeprefix("probability_") for name in table.filter(like="probability_")]
    expected = metrics.confusion_matrix(table["label"], table["prediction"], labels=grades)
    np.testing.assert_array_equal(result.metrics["confusion_matrix"], expected)
    assert sections == CLASS_SECTIONS and "Quadratic kappa (most probable grade)" in page


def test_each_finding_has_its_own_metrics(evaluate_task):
    result, _, sections = evaluate_task("multilabel")
    assert sections == CLASS_SECTIONS and len(result.metrics["classes"]) > 1
    for name, estimates in result.metrics["classes"].items():
        table = result.predictions.dropna(subset=f"label_{name}")
        columns = table[f"label_{name}"].astype(int), table[f"probability_{name}"]
        assert estimates["auroc"]["value"] == pytest.approx(metrics.roc_auc_score(*columns))
        expected = metrics.average_precision_score(*columns)
        assert estimates["average_precision"]["value"] == pytest.approx(expected)


def test_a_regression_has_a_least_squares_calibration(evaluate_task):
    result, _, sections = evaluate_task("regression")
    table = result.predictions.dropna(subset="label")
    slope, _ = np.polyfit(table["prediction"], table["label"], 1)
    assert result.metrics["calibration"]["prediction"]["slope"]["value"] == pytest.approx(
        slope, 1e-4
    )
    assert sections == {"Calibration"}


def test_survival_has_kaplan_meier_curves(evaluate_task):
    result, page, sections = evaluate_task("survival")
    assert sections == {"Calibration", "Decision curve"} and "Kaplan–Meier" in page
    (line,) = result.metrics["calibration"].values()
    assert line["intercept"]["interval"] and "inverse probability of censoring" in page
    events = result.predictions.query("event == 1")
    assert f"{events['patient'].nunique()} ({len(events)} images) have the event" in page
