"""The report's statistics, recomputed from the saved predictions with other libraries."""

import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import logit
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import trajdist
from tests.evaluation.conftest import pack_hospital
from tests.support import build_image_table, invoke_cli
from trajdist.artifacts.weights import read_model_info
from trajdist.errors import TrajdistError

pytestmark = pytest.mark.slow

REFERENCE_METRICS = {
    "auroc": metrics.roc_auc_score,
    "average_precision": metrics.average_precision_score,
    "brier": metrics.brier_score_loss,
    "log_loss": metrics.log_loss,
    "f1": lambda labels, probabilities: metrics.f1_score(labels, probabilities > 0.5),
}


@pytest.fixture(scope="module")
def run(train_run):
    return train_run("first")


@pytest.fixture(scope="module")
def internal(run):
    return trajdist.evaluate(run)


@pytest.fixture(scope="module")
def external(run, external_cohort):
    return trajdist.evaluate(run, data=external_cohort, split="all", external=True)


def read_labelled_predictions(result, file_name="predictions.csv"):
    table = pd.read_csv(result.output_directory / file_name).dropna(subset="label")
    return table.assign(label=table["label"] == "yes")


def read_page_text(result):
    page = (result.output_directory / "report.html").read_text()
    return re.sub(r"<[^>]*>", " ", page).replace("&#39;", "'")


@pytest.mark.parametrize("population", ["all", "first", "trajectory"])
def test_each_column_of_metrics_follows_from_a_saved_table(internal, population):
    suffix = "" if population == "all" else f"-{population}"
    table = read_labelled_predictions(internal, f"predictions{suffix}.csv")
    assert internal.metrics[population]["labelled"] == len(table)
    for name, function in REFERENCE_METRICS.items():
        expected = function(table["label"], table["probability"])
        assert internal.metrics[population][name] == pytest.approx(expected), name


def test_the_introduction_counts_labelled_patients_and_events(internal):
    table = read_labelled_predictions(internal)
    events = table[table["label"]]
    assert table["patient"].nunique() < internal.metrics["patients"] == 60
    assert (
        f"Of 60 scored patients, {table['patient'].nunique()} have a label, on {len(table)} images."
        f" Of these patients, {events['patient'].nunique()} ({len(events)} images) have died = yes."
    ) in read_page_text(internal)
    assert "the run 'first' (best.safetensors, step 2) predicts" in read_page_text(internal)


def test_the_flow_accounts_for_every_row(internal, development_cohort):
    stages = internal.metrics["flow"]
    images, table = build_image_table(development_cohort), read_labelled_predictions(internal)
    split_counts = images["split"].value_counts()
    assert [stage["count"] for stage in stages[:2]] == [len(images)] * 2
    assert stages[0]["name"] == "manifest rows"
    assert stages[-2]["changes"] == {
        "in the train split": -split_counts["train"],
        "in the val split": -split_counts["val"],
    }
    assert stages[-1]["changes"] == {"without a label": len(table) - split_counts["test"]}
    assert (stages[-1]["count"], stages[-1]["patients"]) == (len(table), table["patient"].nunique())


def test_characteristics_describe_each_split_and_withhold_small_counts(
    external, development_cohort
):
    characteristics = external.metrics["characteristics"]
    patients = build_image_table(development_cohort).drop_duplicates("patient")
    ages = patients.loc[patients["split"] == "train", "Age"].astype(float)
    other_patients = external.predictions.drop_duplicates("patient")
    other_ages = other_patients["age"].astype(float)
    training, _, scored = characteristics["Age, mean (SD)"].values()
    assert training == f"{ages.mean():.4g} ({ages.std():.3g})"
    assert scored == f"{other_ages.mean():.4g} ({other_ages.std():.3g})"
    female_count = (other_patients["Sex"] == "F").sum()
    assert [*characteristics["sex: F"].values()][-1] == f"{female_count} ({female_count / 60:.1%})"
    counts = [
        value
        for name in characteristics
        if ": " in name
        for value in characteristics[name].values()
    ]
    assert not any(re.match(r"[1-4] ", count) for count in counts)


def test_thresholded_results_use_the_development_threshold(external, run):
    calibration = read_model_info(run / "best.safetensors").calibration
    threshold, table = calibration.thresholds["yes"], read_labelled_predictions(external)
    is_flagged = table["probability"] >= threshold
    expected_counts = metrics.confusion_matrix(table["label"], is_flagged)
    assert [*external.metrics["decisions"]["yes"].values()] == [threshold, *expected_counts.flat]
    saved = pd.read_csv(
        external.output_directory / "report-files/confusion-matrix.csv", index_col=0
    )
    assert saved.index.name == f"Threshold {threshold:.3g}"
    np.testing.assert_array_equal(saved, expected_counts)
    point = external.metrics["operating_points"]["yes"]
    assert point["f1"]["value"] == pytest.approx(metrics.f1_score(table["label"], is_flagged))
    assert external.metrics["temperature"] == calibration.temperature
    assert "F1 (threshold 0.5)" in read_page_text(external)


def test_calibration_slope_matches_statsmodels(external):
    table = read_labelled_predictions(external)
    model = sm.Logit(table["label"], sm.add_constant(logit(table["probability"]).to_numpy()))
    groups = pd.factorize(table["patient"])[0]
    fit = model.fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True, disp=False)
    slope = external.metrics["calibration"]["yes"]["slope"]
    assert slope["value"] == pytest.approx(fit.params.iloc[1], rel=1e-5)
    assert slope["interval"] == pytest.approx(fit.conf_int().iloc[1].tolist(), rel=1e-5)


def test_the_baseline_is_fitted_on_the_development_train_split(external, development_cohort):
    training = build_image_table(development_cohort).query("split == 'train' and label != 'blank'")
    table = read_labelled_predictions(external, "predictions-baseline.csv")
    age_limits = training["Age"].astype(float).quantile([0.01, 0.99])

    def encode(ages, sexes):
        indicators = [sexes.fillna("") == value for value in ("F", "M", "")]
        return np.column_stack([ages.astype(float).clip(*age_limits), *indicators])

    features = encode(training["Age"], training["sex"])
    scaler = StandardScaler().fit(features)
    reference = LogisticRegression(tol=1e-9).fit(scaler.transform(features), training["label"])
    expected = reference.predict_proba(scaler.transform(encode(table["age"], table["Sex"])))[:, 1]
    np.testing.assert_allclose(table["probability"], expected, atol=2e-3)

    baseline = external.metrics["baseline"]
    auroc = metrics.roc_auc_score(table["label"], table["probability"])
    assert baseline["columns"] == ["age", "Sex"]
    assert baseline["metrics"]["auroc"]["value"] == pytest.approx(auroc) and auroc > 0.8
    difference = baseline["differences"]["auroc"]
    assert difference["value"] == pytest.approx(external.metrics["all"]["auroc"] - auroc)
    assert difference["interval"][0] < difference["value"] < difference["interval"][1] < 0


def test_baseline_columns_can_be_selected(run, tmp_path):
    options = {"out": tmp_path, "report": False}
    assert trajdist.evaluate(run, baseline="SEX", **options).metrics["baseline"]["columns"] == [
        "sex"
    ]
    assert trajdist.evaluate(run, baseline="none", **options).metrics["baseline"] is None
    assert not (tmp_path / "predictions-baseline.csv").exists()
    with pytest.raises(TrajdistError, match=r"--baseline 'height'.*\['Age', 'sex'\]"):
        trajdist.evaluate(run, baseline="height", **options)


def test_figures_and_tables_are_saved_and_have_no_identifiers(internal):
    directory = internal.output_directory / "report-files"
    page = (internal.output_directory / "report.html").read_text()
    figure_paths = sorted(directory.glob("*.svg"))
    assert len(figure_paths) == page.count("<img") == 5
    for path in figure_paths:
        assert ElementTree.parse(path).getroot().tag.endswith("svg")
    table_paths = [path for path in directory.glob("*.csv") if not path.stem.endswith("-data")]
    assert len(table_paths) == page.count("<table>")
    saved = pd.read_csv(directory / "metrics.csv", index_col=0).loc["AUROC"]
    expected = [internal.metrics["all"]["auroc"], *internal.metrics["intervals"]["all"]["auroc"]]
    assert saved.iloc[:3].tolist() == pytest.approx(expected)
    assert not any("id1x" in path.read_text() for path in directory.iterdir())


def test_methods_follow_the_config_and_the_recorded_versions(internal):
    text = read_page_text(internal)
    for phrase in (
        "vit_tiny_patch16_224 (initialized with random weights; fine-tuned)",
        "scheduled for 2 steps, with 8 patients per step, AdamW, a peak learning rate of 0.001",
        "selected by validation AUROC",
        "Training used trajdist",
        f"NumPy {np.__version__}",
    ):
        assert phrase in text


def test_external_validation_names_both_cohorts(external, run, external_cohort, tmp_path):
    assert external.output_directory == run / "eval/clinic-all"
    assert external.metrics["patients"] == 60
    sentence = "developed on the cohort 'cohort', and scored on all of the cohort 'clinic'."
    invoke_cli("export", run, "--out", tmp_path / "model.onnx")
    for text in (read_page_text(external), (tmp_path / "model.onnx.md").read_text()):
        assert sentence in text and "This is an external validation" in text
    assert "External validation on the cohort clinic" in read_page_text(external)
    output = invoke_cli("evaluate", run, "--data", external_cohort, "--out", tmp_path / "part")
    assert "external validation" not in output.lower()
    assert "Results on the cohort clinic, test split" in output and "--split all" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"external": True}, "--external requires --data"),
        ({"split": "all"}, "--split all requires --data"),
        ({"external": True, "data": True}, "took no part in development"),
        ({"split": "all", "data": True}, "that the model was trained on"),
    ],
)
def test_the_development_cohort_is_not_external(run, development_cohort, options, message):
    options = options | {"data": options.get("data") and development_cohort.location}
    with pytest.raises(TrajdistError, match=message):
        trajdist.evaluate(run, **options)


def test_other_class_names_are_rejected_with_the_option_that_maps_them(run, tmp_path):
    cohort = pack_hospital(tmp_path, 12, 3, classes=("survived", "died"), positive="died", test=1)
    with pytest.raises(TrajdistError, match="--map survived=no --map died=yes"):
        trajdist.evaluate(run, data=cohort, split="all")


def test_an_edited_table_is_neither_replaced_nor_removed(run, internal, tmp_path):
    directory = shutil.copytree(internal.output_directory, tmp_path / "copy")
    edited_path = directory / "report-files/metrics.csv"
    edited_path.write_text("edited")
    with pytest.raises(TrajdistError, match=r"metrics\.csv exists.*--overwrite"):
        trajdist.evaluate(run, out=directory)
    trajdist.evaluate(run, out=directory, report=False)
    assert list(edited_path.parent.iterdir()) == [edited_path]
    assert edited_path.read_text() == "edited"
