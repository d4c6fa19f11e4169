"""Prediction, evaluation and export with a plugin's task, which has its own columns."""

import json
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import trajdist
from tests.support import build_smoke_config, invoke_cli, pack_rows, train_in_process
from trajdist.cohort.target import TargetSpec
from trajdist.errors import TrajdistError
from trajdist.inference.predict import run_prediction
from trajdist.metrics.populations import Population
from trajdist.metrics.tables import format_group_names
from trajdist.registry import TASKS
from trajdist.reporting import patient_examples, performance_sections
from trajdist.tasks.classification import BinaryTask
from trajdist.tasks.regression import RegressionTask

pytestmark = pytest.mark.slow

TASK_NAME = "margin"


class MarginTask(BinaryTask):
    """A binary task with a third output, and column names that no built-in task has."""

    logit_count = 2
    output_names = ("absent", "present", "margin")

    def compute_outputs(self, logits):
        probabilities = logits.softmax(dim=-1)
        return torch.cat([probabilities, probabilities[:, 1:] - probabilities[:, :1]], dim=1)

    def build_output_table(self, outputs):
        return pd.DataFrame({"score": outputs[:, 1], "+/- margin": outputs[:, 2]})

    def build_label_table(self, labels):
        return pd.DataFrame({"truth": labels[:, 0]})

    def build_labelled_metric_functions(self, labels, outputs):
        return super().build_labelled_metric_functions(labels, outputs[:, :2])

    def build_binary_problems(self, labels, outputs):
        return BinaryTask(self.target).build_binary_problems(labels, outputs[:, :2])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin-task")
    rows = [
        (patient, day, ["no", "yes"][patient % 2])
        for patient in range(40)
        for day in range(1 + (patient % 4 < 2))
    ]
    cohort = pack_rows(directory, rows, val=0.5, test=0.25)
    overrides = {"task": TASK_NAME, "data.image_size": 32, "train.steps": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TASKS._components, TASK_NAME, MarginTask)
        yield train_in_process(build_smoke_config(cohort, directory / "run", overrides))


@pytest.fixture
def image_paths(run):
    return sorted(run.parent.glob("source/*.png"))[:2]


def test_predict_recognizes_only_its_own_table(run, image_paths, tmp_path, monkeypatch):
    output_path = tmp_path / "out.csv"
    for heat_map_directory in (tmp_path / "maps", None, None):
        table = run_prediction(run, None, image_paths, output_path, {}, heat_map_directory)
    assert list(table) == ["image", "score", "+/- margin", "label_name", "positive_class"]
    pd.read_csv(output_path).assign(checked=1).to_csv(output_path, index=False)
    with pytest.raises(TrajdistError, match="not an earlier output"):
        run_prediction(run, None, image_paths, output_path, {})
    monkeypatch.delitem(TASKS._components, TASK_NAME)
    with pytest.raises(TrajdistError, match="--plugin"):
        run_prediction(run, None, image_paths, output_path, {})


def test_evaluate_recognizes_only_its_own_table(run, tmp_path):
    for _ in range(2):
        invoke_cli("evaluate", run, "--out", tmp_path)
    table = pd.read_csv(tmp_path / "predictions.csv")
    assert list(table)[:5] == ["patient", "time", "image", "truth", "score"]
    table.iloc[:, :4].to_csv(tmp_path / "predictions.csv", index=False)
    with pytest.raises(TrajdistError, match="not an earlier output"):
        invoke_cli("evaluate", run, "--out", tmp_path)


def test_report_export_and_model_card_use_the_tasks_outputs(run, image_paths, tmp_path):
    invoke_cli("evaluate", run, "--report")
    invoke_cli("export", run, "--out", tmp_path / "model.onnx")

    assert "<h2>Discrimination</h2>" in (run / "eval/test/report.html").read_text()
    assert "<h2>Heat maps</h2>" in (run / "eval/test/images.html").read_text()
    predictor = trajdist.load(run)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (outputs,) = session.run(None, {"images": predictor.prepare(image_paths)})
    np.testing.assert_allclose(outputs, predictor.probabilities(image_paths), atol=1e-5)
    output_names = json.loads(session.get_modelmeta().custom_metadata_map["outputs"])
    assert output_names == ["absent", "present", "margin"]
    card = (tmp_path / "model.onnx.md").read_text()
    assert "of the task margin" in card and "[n, 3]" in card and "| 2 | margin |" in card
    assert f"threshold for yes is {predictor.calibration.thresholds['yes']:.4g}" in card


def test_captions_name_the_tasks_scalar_output():
    target = TargetSpec("binary", ["no", "yes"])
    outputs = np.array([0.75, 0.25, -0.5])
    assert patient_examples._format_prediction(MarginTask(target), outputs) == "margin -0.5"
    assert (
        patient_examples._format_prediction(BinaryTask(target), outputs[:2]) == "probability 0.25"
    )


def test_regression_report_assumes_neither_one_output_nor_fitted_parameters():
    task = RegressionTask(TargetSpec("regression", []))
    labels = np.array([[1], [3], [np.nan]], np.float32)
    population = Population(np.arange(3), labels, np.array([[9, 1.5], [9, 2.5], [9, 0]]))
    results = {"label_name": None, "calibration": {}}
    data = SimpleNamespace(task=task, population=population, results=results, population_note="")
    (section,) = performance_sections._build_calibration_section(data)
    assert section.figure.axes[0].collections[0].get_offsets().tolist() == [[1.5, 1], [2.5, 3]]
    group_names = format_group_names(task, labels)
    assert group_names == ["below the mean", "above the mean", "blank"]
