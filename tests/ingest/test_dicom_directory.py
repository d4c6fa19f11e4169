from pathlib import Path

import numpy as np
import pytest

from tests.dicom import write_dicom
from tests.support import (
    build_image_table,
    build_smoke_config,
    invoke_cli,
    read_files,
    train_in_process,
)
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError

STUDY = {"StudyInstanceUID": "1.2.840.99.1", "StudyDate": "19990101"}
FILES = {
    "a/IM1": ("00773311", {"AcquisitionDateTime": "20200305120000.5+0100"}),
    "a/IM2": ("00773311", STUDY | {"AcquisitionDate": "20200301", "AcquisitionTime": "120000.5"}),
    "a/1.2.840.3": (
        "00773311",
        STUDY | {"ContentDate": "20200301", "ContentTime": "1202", "ViewPosition": "LL"},
    ),
    "b/one.dcm": ("773311", {"StudyDate": "20200101"}),
    "b/two.dcm": ("773311", {"StudyDate": "00000000"}),
}


def generate_noise(seed):
    return np.random.default_rng(seed).integers(0, 4096, (32, 32), dtype=np.uint16)


@pytest.fixture
def archive(tmp_path):
    directory = tmp_path / "SECRETDIRECTORY"
    for seed, (name, (patient, fields)) in enumerate(FILES.items()):
        default_fields = {"PatientID": patient, "PatientName": "SECRET^NAME", "ViewPosition": "PA"}
        write_dicom(directory / name, generate_noise(seed), **default_fields | fields)
    (directory / "README.txt").write_text("About this export")
    (directory / ".DS_Store").write_text("")
    return directory


def pack_archive(archive, *options):
    invoke_cli("pack", archive, "--out", archive.with_name("cohort"), "--size", 32, *options)
    return Cohort(archive.with_name("cohort"))


def test_directory_is_packed_by_patient_and_acquisition_time(archive):
    cohort = pack_archive(archive)
    images = build_image_table(cohort).loc[list(FILES)]
    assert images["patient"].tolist() == [patient for patient, _ in FILES.values()]
    assert images["visit"].tolist() == [1, 0, 0, 0, -1]
    assert images["time"].tolist()[:4] == pytest.approx([4 - 2 / 1440, 0, 0, 0], abs=1e-5)
    assert "README.txt" in Path(cohort.location, "skipped.csv").read_text()


def test_header_fields_are_columns_and_labels_can_be_joined(archive, tmp_path):
    (tmp_path / "labels.csv").write_text("Patient ID,label\n00773311,1\n773311,0\n")
    options = ["--labels", tmp_path / "labels.csv", "--keep", "ViewPosition"]
    images = build_image_table(pack_archive(archive, *options, "--where", "view position=PA"))
    assert images["label"].to_dict() == {
        "a/IM1": "1",
        "a/IM2": "1",
        "b/one.dcm": "0",
        "b/two.dcm": "0",
    }
    assert set(images["ViewPosition"]) == {"PA"}


def test_label_table_column_takes_precedence_over_header_field(archive, tmp_path):
    (tmp_path / "l.csv").write_text("PatientID,Discharge date\n00773311,2020-03-02\n773311,\n")
    cohort = pack_archive(archive, "--labels", tmp_path / "l.csv", "--event-time", "Discharge date")
    assert build_image_table(cohort).loc[list(FILES), "label"].tolist() == [*"11100"]


def test_invalid_files_are_listed_in_one_report(archive):
    for slice_index in range(3):
        position = {"SeriesInstanceUID": "1.2.3", "ImagePositionPatient": [0, 0, slice_index]}
        write_dicom(
            archive / f"ct/{slice_index}",
            generate_noise(10 + slice_index),
            PatientID="9",
            **position,
        )
    write_dicom(archive / "cine", np.stack([generate_noise(20), generate_noise(21)]), PatientID="9")
    write_dicom(archive / "no_patient_id", generate_noise(22))
    (archive / "broken.dcm").write_text("text")
    with pytest.raises(TrajdistError) as error:
        pack_archive(archive)
    for part in (
        "slice of a volume",
        "ct/2",
        "several frames",
        "cine",
        "no_patient_id",
        "broken.dcm",
    ):
        assert part in str(error.value)
    assert sorted(build_image_table(pack_archive(archive, "--skip-bad")).index) == sorted(FILES)


def test_header_values_do_not_leak_into_shards_or_runs(archive, tmp_path, capsys):
    (tmp_path / "labels.csv").write_text("patient,label,split\n00773311,1,train\n773311,0,train\n")
    cohort = pack_archive(archive, "--labels", tmp_path / "labels.csv")
    run = train_in_process(build_smoke_config(cohort, tmp_path / "run", {"train.steps": 2}))
    outputs = (
        read_files(cohort.location) | read_files(run) | {"log": str(capsys.readouterr()).encode()}
    )
    secrets = (b"SECRET", b"00773311", b"1.2.840.", b"20200301", b"IM1\0", b"one.dcm", b"README")
    files_with_secrets = {
        name for name, data in outputs.items() if any(word in data for word in secrets)
    }
    assert files_with_secrets == {"identifiers.parquet", "skipped.csv"}
