"""What `pack`, `index` and `inspect` may replace, and who may read what they write."""

import os
import shutil
import stat
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from tests.support import STORED_DIRECTORY, invoke_cli, pack_rows, write_manifest
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import read_model_info
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.training.metrics_logger import MetricsLogger

pytestmark = pytest.mark.usefixtures("use_threads")

ROWS = [("p", 0, 0), ("q", 0, 1)]
INVALID_ROWS = [(patient, "?", 1) for patient in range(11)]


@pytest.fixture(autouse=True)
def set_default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def get_file_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def pack_manifest(directory, rows, **options):
    return pack_cohort(
        write_manifest(directory, rows), directory / "cohort", PackOptions(**options), 16
    )


def test_validation_report_is_private_and_removed_after_success(tmp_path):
    with pytest.raises(TrajdistError, match="lists all invalid rows"):
        pack_manifest(tmp_path, INVALID_ROWS)
    assert get_file_mode(tmp_path / "cohort.problems.csv") == 0o600
    pack_manifest(tmp_path, ROWS)
    assert not (tmp_path / "cohort.problems.csv").exists()


def test_an_unrelated_file_at_the_report_path_is_kept(tmp_path):
    (path := tmp_path / "cohort.problems.csv").write_text("my notes")
    with pytest.raises(TrajdistError, match="is an unrelated file"):
        pack_manifest(tmp_path, INVALID_ROWS)
    pack_manifest(tmp_path, ROWS)
    assert path.read_text() == "my notes"


def test_files_with_identifiers_are_private(tmp_path, monkeypatch, capsys):
    rows = [(*row, "Smith") for row in [*ROWS, ("r", "?", 1)]]
    columns = ("patient", "time", "label", "name")
    cohort = pack_rows(tmp_path, rows, columns, keep=["name"], skip_bad=True)
    modes = {path.name: get_file_mode(path) for path in Path(cohort.location).glob("*.*")}
    assert modes == {
        **dict.fromkeys(["identifiers.parquet", "kept.parquet", "skipped.csv"], 0o600),
        **dict.fromkeys(
            ["index.json", "images.arrow", "patients.arrow", "signatures.arrow"], 0o644
        ),
    }
    monkeypatch.setattr(os, "access", lambda *_: False)  # as for another user
    names = cohort.read_row_metadata(cohort.get_patient_rows(cohort.get_split_patients("train")))
    assert names["patient"].tolist() == ["00000000", "00000001"]
    assert "private to its owner" in capsys.readouterr().err


def test_patients_images_are_not_world_readable(tmp_path):
    cohort = pack_manifest(tmp_path, ROWS, val=0, test=0)
    invoke_cli("inspect", cohort.location)
    assert get_file_mode(tmp_path / "cohort/shards/train-000000.tar") == 0o640
    assert get_file_mode(tmp_path / "cohort/contact-sheet.png") == 0o600
    for name, expected_mode in {"new": 0o700, "resumed": 0o750}.items():
        run = RunDirectory(tmp_path / name)
        if name == "resumed":
            run.tensorboard_directory.mkdir(parents=True)
        MetricsLogger(run, cohort.target, 0).close()
        assert get_file_mode(run.tensorboard_directory) == expected_mode
        assert list(map(get_file_mode, run.tensorboard_directory.iterdir())) == [0o600]


def test_early_warning_inputs_are_not_world_readable(tmp_path):
    columns = ("patient", "time", "label", "name")
    pack_rows(tmp_path, [("p", 0, 0, "Smith")], columns, horizon=1, static=["name"])
    assert {
        get_file_mode(tmp_path / "cohort" / name) for name in ("index.json", "images.arrow")
    } == {0o640}


def test_identical_images_of_one_visit_with_different_labels_are_rejected(tmp_path):
    rows = [("p", "L", 0, 0), ("p", "R", 0, 1)]
    manifest = write_manifest(tmp_path, rows, ("patient", "side", "time", "label"))
    shutil.copy(tmp_path / "scan0000.png", tmp_path / "scan0001.png")
    with pytest.raises(TrajdistError, match="one image has different labels"):
        pack_cohort(manifest, tmp_path / "cohort", PackOptions(series="side", skip_bad=True), 16)
    assert get_file_mode(tmp_path / "cohort.partial") == 0o700


def test_a_contact_sheet_replaces_only_a_contact_sheet(tmp_path):
    cohort = pack_manifest(tmp_path, ROWS, val=0, test=0)
    scan = tmp_path / "scan0000.png"
    original = scan.read_bytes()
    with pytest.raises(TrajdistError, match="--overwrite"):
        invoke_cli("inspect", cohort.location, "--contact-sheet", scan)
    default_path = Path(shutil.copy(scan, tmp_path / "cohort/contact-sheet.png"))
    assert "was not replaced" in invoke_cli("inspect", cohort.location)
    assert scan.read_bytes() == default_path.read_bytes() == original

    invoke_cli("inspect", cohort.location, "--contact-sheet", scan, "--overwrite")
    invoke_cli("inspect", cohort.location, "--contact-sheet", scan)
    with Image.open(scan) as sheet:
        assert sheet.size == (172, 402)


def test_index_replaces_only_its_own_tables(tmp_path):
    directory = Path(pack_manifest(tmp_path, ROWS, val=0, test=0).location)
    (directory / "index.json").unlink()
    (directory / "patients.arrow").write_text("my notes")
    with pytest.raises(TrajdistError, match=r"patients.arrow exists.*\n.*identifiers.parquet"):
        invoke_cli("index", directory)
    assert set(pd.read_parquet(directory / "identifiers.parquet")["patient"]) == {"p", "q"}

    invoke_cli("index", directory, "--overwrite")
    fingerprint = Cohort(directory).fingerprint
    (directory / "index.json").unlink()
    invoke_cli("index", directory, "--label-name", "ICU")
    assert (Cohort(directory).label_name, Cohort(directory).fingerprint) == ("icu", fingerprint)


def test_a_cohort_without_a_label_name_keeps_its_fingerprint():
    cohort = Cohort(STORED_DIRECTORY / "cohort")
    assert cohort.label_name is None
    assert [cohort.fingerprint] == read_model_info(
        STORED_DIRECTORY / "run/model.safetensors"
    ).cohorts
