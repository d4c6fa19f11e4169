"""Each task from a manifest to predictions, with its example config. The demo covers binary."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import trajdist
from tests.support import (
    SMOKE_CONFIG_PATH,
    build_smoke_config,
    invoke_cli,
    load_example_config,
    read_example_pack_arguments,
    train_in_process,
)
from trajdist.artifacts.weights import read_model
from trajdist.cohort.reader import Cohort
from trajdist.data.transforms import to_model_input
from trajdist.errors import TrajdistError
from trajdist.synthetic.tasks import sample_multitask_series, write_sampled_cohort

MIN_METRIC_VALUES = {
    "multiclass": ("auroc", 0.8),
    "multilabel": ("auroc", 0.8),
    "ordinal": ("quadratic_kappa", 0.6),
    "regression": ("r2", 0.5),
    "survival": ("concordance", 0.7),
}


@pytest.fixture(scope="module")
def manifest_path(tmp_path_factory):
    return write_sampled_cohort(
        tmp_path_factory.mktemp("tasks"), sample_multitask_series, 300, image_size=32, seed=0
    )


@pytest.mark.slow
@pytest.mark.parametrize("task", MIN_METRIC_VALUES)
def test_each_task_learns_and_predicts_consistently(manifest_path, tmp_path, task):
    pack_options = ["--out", tmp_path / "cohort", "--size", 32, *read_example_pack_arguments(task)]
    assert f"task is {task}" in invoke_cli("pack", manifest_path, *pack_options)
    overrides = load_example_config(task) | {
        "data.image_size": 32,
        "snapshot.options": "{patch_size: 8, embed_dim: 48, depth: 2, num_heads: 2}",
        **{f"augment.{name}": 0 for name in ("zoom", "brightness", "contrast", "gamma")},
        "train.steps": 160,
        "train.batch_size": 16,
        "validation.every": 160,
        "checkpoint.every": 160,
        "log.every": 160,
    }
    config = build_smoke_config(Cohort(tmp_path / "cohort"), tmp_path / "run", overrides)
    run = train_in_process(config)

    invoke_cli("evaluate", run)
    invoke_cli("predict", run, manifest_path, "--out", tmp_path / "predicted.csv")

    metric, min_value = MIN_METRIC_VALUES[task]
    metrics = json.loads((run / "eval/test/metrics.json").read_text())
    print(task, metric, [metrics[population][metric] for population in ("all", "trajectory")])
    assert metrics["all"][metric] >= min_value
    evaluated = pd.read_csv(run / "eval/test/predictions.csv", index_col="image")
    predicted = pd.read_csv(tmp_path / "predicted.csv", index_col="image").loc[evaluated.index]
    pd.testing.assert_frame_equal(predicted, evaluated[predicted.columns], atol=1e-4)
    outputs = trajdist.load(run)(manifest_path.parent / evaluated.index[0])
    outputs = list(outputs.values()) if isinstance(outputs, dict) else [outputs]
    expected = predicted.select_dtypes(float).iloc[0, -len(outputs) :]
    np.testing.assert_allclose(outputs, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["time_aware", "multiple_instance", "scaled_attention"])
def test_the_temporal_examples_train_and_evaluate(edge_case_cohort, tmp_path, name):
    overrides = load_example_config(name) | {"data.image_size": 32, "train.steps": 2}
    run = train_in_process(build_smoke_config(edge_case_cohort, tmp_path, overrides))
    invoke_cli("evaluate", run, "--split", "val")
    metrics = json.loads((run / "eval/val/metrics.json").read_text())

    # The split has one trajectory, with one image per visit and the final label 2.
    model = read_model(run / metrics["weights"]).eval()
    rows = edge_case_cohort.get_patient_rows(edge_case_cohort.get_split_patients("val"))
    rows = rows[edge_case_cohort.has_trajectory[edge_case_cohort.patient_indices[rows]]]
    pixels = torch.from_numpy(np.stack(edge_case_cohort.read_images(rows)))
    with torch.no_grad():
        output = model.temporal(
            model.temporal.backbone(to_model_input(pixels, 32)),
            visit_indices=torch.arange(3),
            visit_mask=torch.ones(1, 3, dtype=torch.bool),
            times=torch.arange(3.0)[None],
        )
    expected = -output.logits[0].log_softmax(dim=0)[2].item()
    assert metrics["trajectory"]["log_loss"] == pytest.approx(expected, rel=1e-4)


def test_a_metric_of_another_task_is_rejected_before_training(cohort, tmp_path):
    with pytest.raises(TrajdistError, match=r"not a metric of a binary task\. Use one of auroc"):
        invoke_cli(
            "train",
            SMOKE_CONFIG_PATH,
            f"data.path={cohort.location}",
            f"out={tmp_path}",
            "validation.metric=mae",
        )
    assert not (tmp_path / "config.yaml").exists()
