import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.support import (
    SMOKE_CONFIG_PATH,
    TRAJDIST_COMMAND,
    build_smoke_config,
    invoke_cli,
    load_example_config,
    pack_rows,
    start_forked_process,
    to_override_arguments,
    train_in_process,
    wait_for_process,
    wait_until,
)
from trajdist.artifacts.provenance import read_image_provenance
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError
from trajdist.training.validation import Validator

pytestmark = pytest.mark.slow

MARKUP_LABEL = "<script>$x^{</script>"


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """The `ward` column leaks the label, the images are noise, and the test shard is deleted."""
    rows = [
        (patient, day, MARKUP_LABEL if patient % 2 else "no", "AB"[patient % 2])
        for patient in range(24)
        for day in range(1 + patient % 3)
    ]
    columns = ("patient", "time", "label", "ward")
    pack_options = {"folds": 2, "test": 0.2, "keep": ["ward"]}
    packed = pack_rows(tmp_path_factory.mktemp("study"), rows, columns, **pack_options)
    Path(packed.location, packed.get_split_shards("test")[0].name).unlink()
    return packed


def build_arguments(cohort, output_directory, overrides=None):
    defaults = {
        "data.image_size": 32,
        "train.steps": 3,
        "study.seeds": 2,
        "study.workers": 1,
        "align.dim": 32,
    }
    defaults |= {"study.methods": "[paired]", "data.path": cohort.location, "out": output_directory}
    return [
        "study",
        SMOKE_CONFIG_PATH,
        *to_override_arguments(load_example_config("study") | defaults | (overrides or {})),
    ]


@pytest.fixture(scope="module")
def study(cohort, tmp_path_factory):
    invoke_cli(
        *build_arguments(cohort, output_directory := tmp_path_factory.mktemp("study") / "frozen")
    )
    return output_directory


def read_results(directory):
    return json.loads((directory / "study.json").read_text())


def test_results_have_every_arm_and_warn_about_label_leakage(study, cohort):
    results = read_results(study)
    assert set(results["arms"]) == {
        "none",
        "paired",
        "paired-shuffled",
        "paired-self_paired",
        "probe",
        "no-pixels",
        "trajectory",
        "last-image",
    }
    assert (results["verdict"], results["arms"]["no-pixels"]["mean"]) == ("cannot tell", 1)
    assert results["patients"] == len(cohort.get_split_patients("train"))
    assert sum(fold["with"]["no"]["patients"] for fold in results["folds"]) in (9, 10)
    paired = np.array(results["arms"]["paired"]["by_fold_and_seed"])
    unaligned = np.array(results["arms"]["none"]["by_fold_and_seed"])
    assert results["gains"][0]["value"] == pytest.approx((paired - unaligned).mean())
    page = (study / "study.html").read_text()
    assert (
        "<h1>Cannot tell at this sample size" in page and "Warning: a model with no pixels" in page
    )
    assert "&lt;script&gt;" in page and "<script" not in page


def test_runs_neither_train_nor_validate_on_their_held_out_fold(study, cohort):
    for fold in range(2):
        fold_cohort, run = Cohort(cohort.location), study / f"runs/paired-fold{fold}-seed0"
        fold_cohort.hold_out_fold(fold)
        training_checksums = read_image_provenance(run / "seen.npz").training_checksums
        assert not np.isin(fold_cohort.get_split_checksums("val", "test"), training_checksums).any()
        assert "validation" not in (run / "metrics.jsonl").read_text()


def test_cached_features_match_frozen_backbones(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("trajdist.experiments.design.StudyDesign.is_frozen", False)
    no_augmentation = {
        f"augment.{name}": 0
        for name in ("zoom", "rotate", "shift", "brightness", "contrast", "gamma")
    }
    other_cohort = pack_rows(
        tmp_path,
        [
            (patient, day, MARKUP_LABEL if patient % 2 else "no")
            for patient in range(4)
            for day in range(2)
        ],
        image_seed=1,
        patient_namespace="other",
    )
    init_run = train_in_process(
        build_smoke_config(
            other_cohort, tmp_path / "first", {"data.image_size": 32, "train.steps": 1}
        )
    )
    overrides = no_augmentation | {"init.snapshot": init_run, "init.temporal": init_run}
    invoke_cli(*build_arguments(cohort, tmp_path / "pixels", overrides), "--part", "3/16")
    monkeypatch.undo()
    invoke_cli(*build_arguments(cohort, tmp_path / "features", overrides), "--part", "3/16")
    name = "predictions/paired-shuffled-fold0-seed0.npz"
    with (
        np.load(tmp_path / "pixels" / name) as pixels,
        np.load(tmp_path / "features" / name) as features,
    ):
        for key in pixels:
            np.testing.assert_allclose(features[key], pixels[key], atol=1e-3)

    shutil.rmtree(init_run)
    train_in_process(
        build_smoke_config(other_cohort, init_run, {"data.image_size": 32, "train.steps": 2})
    )
    with pytest.raises(TrajdistError, match="or the init weights changed"):
        invoke_cli(*build_arguments(cohort, tmp_path / "features", overrides))


def test_interrupted_two_worker_study_resumes_to_the_same_results(study, cohort, tmp_path):
    process = start_forked_process(
        *TRAJDIST_COMMAND, *build_arguments(cohort, tmp_path, {"study.workers": 2})
    )
    wait_until(lambda: list(tmp_path.glob("predictions/*.npz")), process)
    process.send_signal(signal.SIGTERM)
    wait_for_process(process, expect_success=False)
    finished_count = len(list(tmp_path.glob("predictions/*.npz")))
    assert f"{16 - finished_count} of the study's 16 runs remain" in invoke_cli(
        *build_arguments(cohort, tmp_path)
    )
    assert finished_count < 16 and read_results(tmp_path) == read_results(study)


def test_added_methods_reuse_finished_runs_and_other_changes_are_rejected(study, cohort, tmp_path):
    copy = shutil.copytree(study, tmp_path / "copy")
    output = invoke_cli(*build_arguments(cohort, copy, {"study.methods": "[paired, conditional]"}))
    assert "8 of the study's 24 runs remain" in output and "Computing" not in output
    assert read_results(copy)["intervals_hold_for"] == 8
    with pytest.raises(TrajdistError, match=r"train\.steps was 3 and is now 4"):
        invoke_cli(*build_arguments(cohort, copy, {"train.steps": 4}))


def test_invalid_configs_are_rejected_before_training(cohort, tmp_path):
    short_run_overrides = {
        "data.image_size": 32,
        "train.steps": 1,
        "objective": "pretraining",
        "data.fold": 0,
    }
    pretrained = train_in_process(
        build_smoke_config(cohort, tmp_path / "pretrained0", short_run_overrides)
    )
    teacher = train_in_process(
        build_smoke_config(
            cohort, tmp_path / "teacher", short_run_overrides | {"objective": "trajectory"}
        )
    )
    for overrides, message in [
        ({"init.temporal": teacher}, "selected by its score on fold 0"),
        ({"align.method": "kernel"}, r"study\.methods lacks"),
        ({"init.snapshot": pretrained}, "images that this run holds out"),
        (
            {"init.snapshot": tmp_path / "pretrained{fold}"},
            "no run directory .*pretrained1",
        ),
        ({"data.fold": 1}, "the study sets them"),
        ({"out": pretrained}, "not by a study"),
        ({"data.use": "snapshots"}, "nothing to study"),
        ({"study.label_multiples": [2]}, "cannot train with 2 times its labelled patients"),
    ]:
        with pytest.raises(TrajdistError, match=message):
            invoke_cli(*build_arguments(cohort, tmp_path / "study", overrides))
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("freeze", ["[]", "[snapshot.backbone, temporal.backbone]"])
def test_patient_limit_with_an_unlabelled_extra_cohort(cohort, tmp_path, freeze):
    other_cohort = pack_rows(
        tmp_path,
        [(patient, day, "") for patient in range(4) for day in range(2)],
        image_seed=1,
        patient_namespace="other",
    )
    extra = json.dumps([{"path": other_cohort.location, "share": 0.5}])
    overrides = {"data.extra": extra, "data.patients": 3, "train.freeze": freeze}
    invoke_cli(*build_arguments(cohort, tmp_path / "study", overrides))
    provenance = read_image_provenance(tmp_path / "study/runs/none-fold0-seed0/seen.npz")
    is_training_row = np.isin(cohort.checksums, provenance.training_checksums)
    assert len(set(cohort.patient_indices[is_training_row])) == 3
    assert read_results(tmp_path / "study")["patients"] == len(cohort.get_split_patients("train"))


def test_extra_cohort_with_an_image_of_any_fold_is_rejected(cohort, tmp_path):
    (row,) = cohort.patient_row_offsets[np.flatnonzero(cohort.fold_indices == 1)[:1]]
    manifest = tmp_path / "manifest.csv"
    image_name = cohort.read_row_metadata(np.array([row]))["image"][0]
    manifest.write_text(f"patient,time,image,label\nx,0,{image_name},")
    source = Path(cohort.location).with_name("source")
    invoke_cli("pack", manifest, "--images", source, "--out", tmp_path / "extra", "--size", 32)
    extra = json.dumps([{"path": str(tmp_path / "extra"), "share": 0.2}])
    with pytest.raises(TrajdistError, match="would train on 1 val or test images"):
        invoke_cli(*build_arguments(cohort, tmp_path / "study", {"data.extra": extra}))


def test_label_curve_and_early_stopping_use_only_the_labelled_training_patients(
    cohort, tmp_path, monkeypatch
):
    scored_patients, trained_patients = {}, {}
    validate_weights = Validator.validate_weights

    def record_patients(validator, stop_training):
        train_module = validator.train_module
        name, has_label = train_module.config.out.name, train_module.cohort.has_label
        patients = train_module.planner.sources[0].sampler.patients
        assert has_label[validator.patient_indices].all()
        scored_patients[name] = set(validator.patient_indices)
        trained_patients[name] = set(patients[has_label[patients]])
        return validate_weights(validator, stop_training)

    monkeypatch.setattr(Validator, "validate_weights", record_patients)
    overrides = {
        "study.methods": "[linear]",
        "study.label_multiples": [1.5],
        "data.labelled_patients": 6,
        "data.feature_cache": tmp_path / "cache",
        "validation.stop_after": 1,
    }
    output = invoke_cli(*build_arguments(cohort, tmp_path / "study", overrides))

    for fold in range(2):
        for arm, labelled_count in {"none": 6, "linear": 6, "none-x1.5": 9}.items():
            name = f"{arm}-fold{fold}-seed0"
            labelled_patients = scored_patients[name] | trained_patients[name]
            assert len(labelled_patients) == labelled_count == len(trained_patients[name]) + 1
            assert (cohort.fold_indices[list(labelled_patients)] == 1 - fold).all()
    assert trained_patients["none-fold0-seed0"] == trained_patients["linear-fold0-seed0"]
    assert trained_patients["none-fold0-seed0"] != trained_patients["none-fold0-seed1"]
    results = read_results(tmp_path / "study")
    assert results["label_curve"]["labelled_patients"] == [6, 9]
    expected_scores = [results["arms"][arm]["mean"] for arm in ("none", "none-x1.5")]
    assert results["label_curve"]["scores"]["none"] == expected_scores
    assert "Label efficiency" in (tmp_path / "study/study.html").read_text()
    assert "more patients would not separate it" in output and "sample size" not in output
    assert not list((tmp_path / "study").rglob("*.safetensors"))
    assert not (tmp_path / "study/features").exists()


def test_submit_creates_a_job_array(cohort, tmp_path):
    script = invoke_cli(
        "submit", *build_arguments(cohort, tmp_path, {"study.workers": "null"}), "--dry-run"
    )
    assert "--array=0-15" in script and "--part 1/16" in script
