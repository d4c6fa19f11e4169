"""Patients and images that influenced a model are never scored as held out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tests.dicom import write_dicom
from tests.support import (
    STORED_DIRECTORY,
    build_image_table,
    build_smoke_config,
    invoke_cli,
    read_files,
    train_in_process,
)
from trajdist.artifacts.overlap import OverlapFinder
from trajdist.artifacts.patient_matching import match_identifiers
from trajdist.artifacts.provenance import describe_exposure
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError
from trajdist.evaluation.preflight import open_evaluation_cohort
from trajdist.imaging.near_duplicates import group_near_duplicates
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.training.initialization import build_initial_model
from trajdist.training.setup import open_training_data

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("use_threads")]

IMAGE_SIZE = 64
OVERRIDES = {"data.image_size": 32, "train.steps": 1}
TRAINING_ROWS = [
    ("MRN-ada", "0.png", "train"),
    ("MRN-bob", "1.png", "train"),
    ("MRN-cyd", "2.png", "val"),
    ("MRN-dan", "3.png", "val"),
    ("MRN-eve", "4.png", "test"),
]


def pack_images(directory, rows, size=IMAGE_SIZE, **options):
    """Pack (patient, image, split) rows. `N.jpg` is a re-encoded copy of `N.png`."""
    directory.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame(rows, columns=["patient", "image", "split"])
    for name in table["image"]:
        noise = np.random.default_rng(int(Path(name).stem)).integers(0, 256, (24, 24), np.uint8)
        Image.fromarray(noise).resize((128, 128)).save(directory / name)
    table.assign(time=0, label=table.index % 2).to_csv(directory / "manifest.csv", index=False)
    return pack_cohort(
        directory / "manifest.csv", directory / "cohort", PackOptions(**options), size
    )


def pack_test_split(directory, patient, image, **options):
    rows = [("new-1", "90.png", "train"), ("new-2", "91.png", "train"), (patient, image, "test")]
    return pack_images(directory, rows, **options)


def check_overlap(run, cohort, training_data=()):
    run_directory = RunDirectory(run)
    weights_path = run_directory.resolve_weights_path(None)
    _, _, status = open_evaluation_cohort(
        run_directory, weights_path, "test", cohort.location, training_data
    )
    return status.patient_overlap, status.image_copies


def build_model(cohort, overrides):
    config = build_smoke_config(cohort, overrides=OVERRIDES | overrides)
    return build_initial_model(config, open_training_data(config))


def build_extra_overrides(cohort):
    return {"data.extra": json.dumps([{"path": cohort.location, "share": 0.5}])}


def strip_signatures(cohort):
    """Remove the image signatures, as in a cohort from an earlier version."""
    Path(cohort.location, "signatures.arrow").unlink()
    header = cohort.header.model_dump()
    del header["tables"]["signatures.arrow"]
    Path(cohort.location, "index.json").write_text(json.dumps(header))


@pytest.fixture(scope="module")
def training_cohort(tmp_path_factory):
    return pack_images(tmp_path_factory.mktemp("training"), TRAINING_ROWS)


@pytest.fixture(scope="module")
def run(training_cohort, tmp_path_factory):
    return train_in_process(
        build_smoke_config(training_cohort, tmp_path_factory.mktemp("run"), OVERRIDES)
    )


@pytest.fixture(scope="module")
def derived_run(run, tmp_path_factory):
    """A run that starts from `run`, and has an extra cohort."""
    directory = tmp_path_factory.mktemp("descendant")
    main_rows = [(10, "10.png", "train"), (11, "11.png", "train"), (12, "12.png", "test")]
    main_cohort = pack_images(directory / "main", main_rows)
    extra_cohort = pack_images(
        directory / "extra", [(20, "20.png", "train"), (21, "21.png", "train")]
    )
    overrides = OVERRIDES | build_extra_overrides(extra_cohort) | {"init.snapshot": run}
    return train_in_process(build_smoke_config(main_cohort, directory / "run", overrides))


LEAKS = [
    ("mrn-ADA", "50.png", "1 of the 1 patients.*training patients.*--patient-namespace"),
    ("unrelated", "0.jpg", "1 images.*re-encoded copies of training images"),
]


@pytest.mark.parametrize(("patient", "image", "message"), LEAKS)
def test_overlap_is_rejected_by_evaluate_extra_cohorts_and_init(
    run, derived_run, training_cohort, tmp_path, patient, image, message
):
    cohort = pack_test_split(tmp_path, patient, image)
    for evaluated_run in (run, derived_run):
        with pytest.raises(TrajdistError, match=message):
            check_overlap(evaluated_run, cohort)
    for overrides in [
        build_extra_overrides(training_cohort),
        {"init.snapshot": run},
        {"init.temporal": derived_run},
    ]:
        with pytest.raises(TrajdistError, match=message):
            build_model(cohort, overrides)


@pytest.mark.parametrize(("patient", "image"), [("MRN-ada", "50.png"), ("unrelated", "20.jpg")])
def test_a_run_without_a_provenance_record_is_checked_through_its_config(
    derived_run, tmp_path, patient, image
):
    run = shutil.copytree(derived_run, tmp_path / "run")
    (run / "provenance.npz").unlink()
    strip_signatures(cohort := pack_test_split(tmp_path, patient, image))
    with pytest.raises(TrajdistError, match="scores would be inflated"):
        check_overlap(run, cohort)


def test_a_version_1_run_is_checked(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))
    stored = Cohort("cohort")
    patient = build_image_table(stored).query("split == 'train'")["patient"].iloc[0]
    size = stored.header.size
    with pytest.raises(TrajdistError, match="1 of the 1 patients"):
        check_overlap(Path("run"), pack_test_split(tmp_path / "a", patient, "50.png", size=size))
    unrelated = pack_test_split(tmp_path / "b", "unrelated", "50.png", size=size)
    # The stored images are too small to have signatures, so copies cannot be checked.
    assert check_overlap(Path("run"), unrelated) == ("none", "not checked")
    shutil.rmtree("cohort")
    assert check_overlap(Path("run"), unrelated) == ("not checked", "not checked")


def test_validation_patients_are_scored_only_by_weights_that_they_did_not_select(run, tmp_path):
    cohort = pack_test_split(tmp_path, "MRN-cyd", "50.png")
    with pytest.raises(TrajdistError, match=r"(?s)validation patients.*--weights last"):
        check_overlap(run, cohort)
    model_info, _, _ = open_evaluation_cohort(
        RunDirectory(run), run / "model.safetensors", "test", cohort.location
    )
    assert model_info.calibration is None


def test_unseen_patients_are_accepted(run, derived_run, training_cohort, tmp_path):
    assert check_overlap(run, training_cohort) == ("none", "none")
    cohort = pack_test_split(tmp_path, "MRN-eve", "4.jpg")
    assert check_overlap(derived_run, cohort) == ("none", "none")


def test_a_namespace_declares_different_people_but_not_different_images(run, tmp_path):
    cohort = pack_test_split(tmp_path / "a", "MRN-ada", "50.png", patient_namespace="north")
    assert check_overlap(run, cohort) == ("declared different", "none")
    cohort = pack_test_split(tmp_path / "b", "MRN-ada", "0.jpg", patient_namespace="north")
    with pytest.raises(TrajdistError, match="re-encoded copies"):
        check_overlap(run, cohort)


def test_results_report_unchecked_overlap_without_identifiers(run, tmp_path):
    cohort = pack_test_split(tmp_path, "MRN-ada", "50.png")
    Path(cohort.location, "identifiers.parquet").unlink()
    output = invoke_cli("evaluate", run, "--data", cohort.location, "--out", tmp_path, "--report")
    assert json.loads((tmp_path / "metrics.json").read_text())["patient_overlap"] == "not checked"
    for text in (output, (tmp_path / "report.html").read_text()):
        assert "Patient overlap was not checked" in text


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (("00001", ""), ("1", ""), True),
        (("00001", ""), ("1.0", ""), True),
        (("P-007", ""), ("p-7", ""), True),
        (("10", ""), ("1", ""), False),
        (("0 (A)", "A"), ("0", "a"), True),
        (("0 (A)", "A"), ("00", ""), True),
        (("0 (A)", ""), ("0", "A"), True),
        (("0 (old)", "A"), ("0 (old)", ""), True),
        (("0 (A)", "A"), ("0", "B"), False),
        (("0 (A)", ""), ("0 (B)", ""), False),
    ],
)
def test_identifiers_match_unless_their_ids_or_known_issuers_differ(first, second, expected):
    assert match_identifiers([first], [second]) == match_identifiers([second], [first])
    assert match_identifiers([first], [second]) == [expected]


def test_dicom_cohorts_are_compared_by_id_and_issuer(tmp_path):
    archives = {
        "training": [("001", "A"), ("001", "B"), ("002", "A"), ("003", "")],
        "same": [("1", "B"), ("2", ""), ("3", "B")],
        "other": [("1", "C"), ("2", "C")],
    }
    cohorts, generator = {}, np.random.default_rng(0)
    for name, patients in archives.items():
        for index, (patient_id, issuer) in enumerate(patients):
            pixels = generator.integers(256, size=(8, 8), dtype=np.uint8)
            fields = {"PatientID": patient_id, "IssuerOfPatientID": issuer, "StudyDate": "20200301"}
            write_dicom(tmp_path / name / f"{index}.dcm", pixels, **fields)
        cohorts[name] = pack_cohort(
            tmp_path / name, tmp_path / f"{name}-cohort", PackOptions(val=0, test=0), 8
        )
    exposures = [describe_exposure(cohorts["training"], "trained")]
    same_errors, other_errors = (
        OverlapFinder(cohorts[name], ["train"], []).find_overlap(exposures).errors
        for name in ("same", "other")
    )
    assert same_errors[0].startswith("3 of the 3 patients") and other_errors == []
    metadata = cohorts["same"].read_row_metadata(np.arange(1))
    assert list(metadata) == ["patient", "series", "time", "image"]


def test_training_data_locates_a_cohort_that_has_moved(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))
    patient = build_image_table(Cohort("cohort")).query("split == 'train'")["patient"].iloc[0]
    size = Cohort("cohort").header.size
    cohort = pack_test_split(tmp_path / "new", patient, "50.png", size=size)
    Path("cohort").rename("moved")
    arguments = ["evaluate", "run", "--data", cohort.location]
    output = invoke_cli(*arguments)
    assert f"{Path('cohort').resolve()} was not found" in output and "--training-data" in output
    assert "The label was not checked, because the model stores no label name" in output
    for prefix in ([], ["submit", "--dry-run"]):
        with pytest.raises(TrajdistError, match="1 of the 1 patients"):
            invoke_cli(*prefix, *arguments, "--training-data", "moved")
    with pytest.raises(TrajdistError, match="not a cohort that the model was trained on"):
        check_overlap(Path("run"), cohort, [cohort.location])
    assert "not checked" not in invoke_cli("evaluate", "run", "--training-data", "moved")


def test_training_data_is_used_for_a_provenance_record(run, training_cohort, tmp_path):
    cohort = pack_test_split(tmp_path, "MRN-ada", "50.png")
    moved = Path(training_cohort.location).rename(tmp_path / "moved")
    try:
        _, _, status = open_evaluation_cohort(
            RunDirectory(run), run / "best.safetensors", "test", cohort.location
        )
        assert status == ("not checked", "none", [training_cohort.location])
        with pytest.raises(TrajdistError, match="1 of the 1 patients"):
            check_overlap(run, cohort, [str(moved)])
    finally:
        moved.rename(training_cohort.location)


@pytest.mark.parametrize(
    ("second_image", "hint", "options"),
    [
        ("0.png", "--test 1 or with --val 0 --test 0", {"val": 0, "test": 0}),
        ("0.png", "--test 1 or with --val 0 --test 0", {"test": 1}),
        ("0.jpg", "--no-detect-copies", {"detect_copies": False}),
    ],
)
def test_suggested_option_resolves_the_linked_patients_error(tmp_path, second_image, hint, options):
    rows = [("a", "0.png", ""), ("b", f"copy/{second_image}", "")]
    (tmp_path / "copy").mkdir()
    with pytest.raises(TrajdistError, match=rf"more than one split[^-]*{hint}\.\n"):
        pack_images(tmp_path, rows, split="none")
    assert len(pack_images(tmp_path, rows, split="none", **options).split_indices) == 2


def test_a_run_records_patients_only_by_index(run, training_cohort):
    assert not any(b"MRN-" in contents for contents in read_files(run).values())
    with np.load(run / "provenance.npz") as stored:
        assert sorted(stored) == [
            "exposures",
            "format_version",
            *(f"{name}_{number}" for name in ("patients", "signatures") for number in (0, 1)),
        ]
        assert stored["patients_0"].tolist() == training_cohort.get_split_patients("train").tolist()


def test_pack_rejects_a_given_split_that_separates_copies(tmp_path):
    with pytest.raises(TrajdistError, match=r"re-encoded copies.*more than one split"):
        pack_test_split(tmp_path / "a", "unrelated", "90.jpg")
    cohort = pack_test_split(tmp_path / "b", "unrelated", "90.jpg", detect_copies=False)
    assert cohort.list_splits() == ["train", "test"]


def test_pack_keeps_copies_in_one_split_and_fold(tmp_path):
    names = [f"{number}.{suffix}" for number in range(10) for suffix in ("png", "jpg")]
    images = build_image_table(
        pack_images(tmp_path, [(name, name, "") for name in names], split="none")
    )
    counts = images.groupby(lambda name: Path(name).stem)[["split", "fold"]].nunique()
    assert images["split"].nunique() == 3 and (counts == 1).all(axis=None)


def test_chains_of_matches_form_one_group_and_blank_images_match_nothing():
    bits = np.zeros((6, 512), bool)
    bits[1:5] = np.random.default_rng(0).random(512) < 0.5
    bits[2, :80] ^= True  # too far from row 1, except through row 4
    bits[3] ^= True
    bits[4, :40] ^= True
    assert group_near_duplicates(np.packbits(bits, axis=1)).tolist() == [0, 1, 1, 3, 1, 5]


@pytest.mark.parametrize("size", [24, 32])
def test_distinct_images_are_not_linked_at_small_sizes(manifest, tmp_path, capsys, size):
    pack_cohort(manifest, tmp_path / "cohort", PackOptions(), size)
    output = capsys.readouterr().out
    assert "share identical images" not in output
    assert ("not checked for re-encoded copies" in output) == (size < 32)
