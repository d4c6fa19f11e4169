"""Early warning from a manifest to per-visit risks, with the example config."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.support import (
    build_smoke_config,
    flatten_weights,
    invoke_cli,
    load_example_config,
    read_example_pack_arguments,
    train_in_process,
)
from trajdist.artifacts.weights import read_model_info
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import is_labelled
from trajdist.data.windows import select_training_rows
from trajdist.errors import TrajdistError
from trajdist.synthetic.tasks import sample_deterioration_series, write_sampled_cohort
from trajdist.training.initialization import build_initial_model
from trajdist.training.setup import resolve_training_data

pytestmark = pytest.mark.slow

WINDOW = 4
RISK_COLUMNS = ["risk_icu_within_2", "risk_shock_within_2"]
SHORT_RUN_OVERRIDES = {
    "train.steps": 200,
    "train.batch_size": 16,
    "train.lr": 2e-3,
    "data.max_visits": WINDOW,
    "temporal.backbone": "vit_tiny_patch16_224",  # from scratch, the ResNet takes longer
    "temporal.options": "{patch_size: 8, embed_dim: 32, depth: 1, num_heads: 2}",
    **{
        f"augment.{augmentation}": 0 for augmentation in ("zoom", "brightness", "contrast", "gamma")
    },
    **dict.fromkeys(["validation.every", "checkpoint.every", "log.every"], 200),
}


@pytest.fixture(scope="module")
def manifest_path(tmp_path_factory):
    """A manifest in which a third of the rows have no image."""
    path = write_sampled_cohort(
        tmp_path_factory.mktemp("ward"), sample_deterioration_series, 250, image_size=32, seed=0
    )
    rows = pd.read_csv(path)
    rows.assign(image=rows["image"].mask(rows.index % 3 == 2)).to_csv(path, index=False)
    return path


def train_and_evaluate(manifest_path, name, *options):
    cohort = manifest_path.with_name(name)
    options = [*read_example_pack_arguments("early_warning"), *options]
    invoke_cli("pack", manifest_path, "--out", cohort, "--size", 32, *options)
    overrides = load_example_config("early_warning") | SHORT_RUN_OVERRIDES | {"data.image_size": 32}
    run = train_in_process(
        build_smoke_config(Cohort(cohort), manifest_path.with_name(f"{name}-run"), overrides)
    )
    invoke_cli("evaluate", run)
    return run


@pytest.fixture(scope="module")
def run(manifest_path):
    return train_and_evaluate(manifest_path, "both")


@pytest.fixture(scope="module")
def run_without_images(manifest_path):
    return train_and_evaluate(manifest_path, "labs", "--image", "none")


def predict_risks(run, manifest_path, rows):
    rows.to_csv(manifest_path.with_name("new.csv"), index=False)
    invoke_cli(
        "predict",
        run,
        manifest_path.with_name("new.csv"),
        "--out",
        manifest_path.with_name("risks.csv"),
    )
    return pd.read_csv(manifest_path.with_name("risks.csv"), index_col=["patient", "time"])


def compute_precision_lift(run, event):
    metrics = json.loads((run / "eval/test/metrics.json").read_text())["all"]
    print(event, {key: value for key, value in metrics.items() if event in key})
    return metrics[f"average_precision/{event}_within_2"] / metrics[f"prevalence/{event}_within_2"]


def test_each_event_is_learned_from_the_input_that_shows_it(run, run_without_images):
    assert (
        min(
            compute_precision_lift(run, "icu"),
            compute_precision_lift(run, "shock"),
            compute_precision_lift(run_without_images, "shock"),
        )
        > 4
    )
    assert compute_precision_lift(run_without_images, "icu") < 2


@pytest.mark.parametrize("run_fixture", ["run", "run_without_images"])
def test_predict_agrees_with_evaluate_and_needs_no_event(request, manifest_path, run_fixture):
    run = request.getfixturevalue(run_fixture)
    evaluated = pd.read_csv(run / "eval/test/predictions.csv", index_col=["patient", "time"])
    rows = pd.read_csv(manifest_path).drop(columns=["icu", "shock", "discharged"])
    rows = rows[rows["patient"].isin(evaluated.index.levels[0])].sample(frac=1, random_state=0)
    predicted = predict_risks(run, manifest_path, rows)
    assert predicted.index.tolist() == list(zip(rows["patient"], rows["time"], strict=True))
    pd.testing.assert_frame_equal(
        predicted.loc[evaluated.index], evaluated[RISK_COLUMNS], atol=1e-5
    )


def test_a_risk_depends_only_on_the_window_that_ends_at_its_visit(run, manifest_path):
    rows = pd.read_csv(manifest_path).fillna({"lactate": 1})
    rows = rows[rows["patient"] == rows["patient"].mode()[0]]
    full_history_risks = predict_risks(run, manifest_path, rows)
    assert len(rows) > 2 * WINDOW
    for end in (1, WINDOW, WINDOW + 1, len(rows) - 1):
        window_risks = predict_risks(run, manifest_path, rows[max(end - WINDOW, 0) : end])
        np.testing.assert_allclose(
            window_risks.iloc[-1], full_history_risks.iloc[end - 1], atol=1e-5
        )
    truncated_risks = predict_risks(run, manifest_path, rows[-2:])
    assert not np.allclose(truncated_risks.iloc[-1], full_history_risks.iloc[-1], atol=1e-5)


def test_targets_have_equal_weight_and_their_full_window_in_training(run, manifest_path):
    cohort = Cohort(manifest_path.with_name("both"))
    epoch_count = 400
    patients = np.arange(40)
    weights = np.zeros(len(cohort.patient_indices))
    for epoch in range(epoch_count):
        selection = select_training_rows(cohort, patients, WINDOW, 0, epoch, "visits")
        weights[selection.rows] += selection.weight / epoch_count
        targets = selection.rows[selection.weight > 0]
        window_starts = targets - np.minimum(cohort.visit_indices[targets], WINDOW - 1)
        assert np.isin(window_starts, selection.rows).all()
    rows = cohort.get_patient_rows(patients)
    assert weights[rows[is_labelled(cohort.labels[rows])]] == pytest.approx(1, abs=0.25)


def test_init_temporal_also_loads_the_input_encoder(run_without_images, manifest_path):
    cohort = Cohort(manifest_path.with_name("labs"))
    overrides = load_example_config("early_warning") | SHORT_RUN_OVERRIDES
    overrides |= {"data.image_size": 32, "init.temporal": run_without_images / "model.safetensors"}
    config = build_smoke_config(cohort, overrides=overrides)
    model = build_initial_model(config, resolve_training_data(config, [cohort]))
    assert flatten_weights(model.state_dict()).equal(flatten_weights(run_without_images))


def test_inputs_are_scaled_by_the_train_split_alone(run, manifest_path):
    cohort = Cohort(manifest_path.with_name("both"))
    ages = cohort.inputs.values[:, cohort.inputs.names.index("age")]
    scale = read_model_info(run / "model.safetensors").spec.histories.inputs[0]
    ages = ages.clip(scale.lowest, scale.highest)
    assert scale.mean == pytest.approx(ages[cohort.get_split_row_mask("train")].mean())
    assert scale.mean != pytest.approx(ages.mean())


def test_evaluate_rejects_training_measurements_in_a_resplit_cohort(
    run_without_images, manifest_path
):
    resplit_cohort = manifest_path.with_name("resplit")
    options = [*read_example_pack_arguments("early_warning"), "--image", "none", "--seed", 1]
    invoke_cli("pack", manifest_path, "--out", resplit_cohort, "--size", 32, *options)
    assert "Checksums match" in invoke_cli("inspect", resplit_cohort)
    with pytest.raises(TrajdistError, match="the model was trained on"):
        invoke_cli("evaluate", run_without_images, "--data", resplit_cohort)


def test_invalid_prediction_manifests_raise_specific_errors(run, manifest_path):
    rows = pd.read_csv(manifest_path).head(3)
    for invalid_rows, message in [
        (rows.drop(columns="lactate"), "no column 'lactate'"),
        (rows.assign(sex="female"), "the data has sex=female"),
        (rows.assign(sex=1), "the data has sex=1"),
        (rows.assign(time=["2020-01-01", "2020-01-02", "2020-01-03"]), "times as numbers"),
    ]:
        with pytest.raises(TrajdistError, match=message):
            predict_risks(run, manifest_path, invalid_rows)
    with pytest.raises(TrajdistError, match="from one manifest"):
        invoke_cli("predict", run, manifest_path.parent / "images")
