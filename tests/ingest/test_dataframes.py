"""A pandas DataFrame as the manifest or as the label table."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.support import write_manifest
from trajdist.errors import TrajdistError
from trajdist.ingest.diagnostics import ValidationReport
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.ingest.tables.reader import read_raw_table
from trajdist.ingest.tables.table import Table

VISITS = pd.DataFrame({"patient": [*"ppq"], "time": [0, 1, 0], "image": [*"abc"]})


def read_columns(source):
    table = Table(read_raw_table(source, []), ValidationReport(""))
    return {name: table.read_column(name).to_dict() for name in table.raw_table.header}


def test_dataframe_and_csv_give_the_same_fingerprint(tmp_path, monkeypatch):
    rows = [(7, "2020-01-01", 1), (7, "2020-01-05", 1), ("x", "", 0), (9, "2020-02-01", "")]
    manifest = write_manifest(tmp_path / "source", rows)
    expected = pack_cohort(manifest, tmp_path / "csv", PackOptions(), 32).fingerprint
    frame = pd.DataFrame(
        {
            "patient": [7, "7", "x", 9.0],
            "time": pd.to_datetime([time or None for _, time, _ in rows]),
            "label": [1, 1, 0, np.nan],
            "image": [Path(f"scan{row:04d}.png") for row in range(4)],
        }
    ).set_index("patient")
    original = frame.copy()

    options = PackOptions(images=manifest.parent)
    assert pack_cohort(frame, tmp_path / "images_option", options, 32).fingerprint == expected
    monkeypatch.chdir(manifest.parent)
    assert pack_cohort(frame, tmp_path / "cwd", PackOptions(), 32).fingerprint == expected
    pd.testing.assert_frame_equal(frame, original)


def test_dataframe_is_read_like_its_parquet_file(tmp_path):
    frame = pd.DataFrame(
        {
            "patient": [*"pqr"],
            "visit": [3, 2, 1],
            "category": pd.Categorical(["PA", None, "AP"]),
            "integer_category": pd.Categorical([1, None, 2]),
            "float": [1, np.nan, 2.5],
            "float32": np.array([1, np.nan, 0.1], np.float32),
            "numpy_scalar": pd.Series([np.float32(1), None, np.float32(2.5)], dtype=object),
            "nullable": pd.array([1, None, 2], "Int64"),
            "boolean": [True, None, False],
            "date": pd.to_datetime(["2020-01-01 09:30Z", None, "2020-01-02 00:00Z"]),
            "duration": pd.to_timedelta([36, None, 48], "h"),
            "findings": [("a", "b"), None, ()],
            "finding_set": [{"a"}, None, set()],
        }
    ).set_index(["patient", "visit"])
    frame.to_parquet(tmp_path / "table.parquet")
    columns = read_columns(frame)
    assert columns == read_columns(tmp_path / "table.parquet")
    assert columns["float"] == {1: "1", 2: "", 3: "2.5"}


def test_label_table_can_be_a_dataframe(preview_table):
    labels = pd.DataFrame({"label": [1, 0]}, pd.Index([*"pq"], name="patient"))
    for source in (VISITS, VISITS.to_csv(index=False)):
        assert sorted(preview_table(source, labels=labels).labels[:, 0]) == [0, 1, 1]


def test_ambiguous_scope_error_suggests_join_for_a_label_dataframe(preview_table):
    labels = pd.DataFrame({"image": ["a"], "label": [1]})
    with pytest.raises(TrajdistError, match=r"--label-scope .* --join patient"):
        preview_table(VISITS, labels=labels)


def test_errors_name_the_dataframe_and_number_rows_by_position(preview_table):
    frame = VISITS.assign(label=1, patient=["p", None, "q"]).set_axis([30, 30, 10])
    message = r"cannot use the DataFrame:\s+'patient' is blank:\s+row 2\n"
    with pytest.raises(TrajdistError, match=message):
        preview_table(frame)


@pytest.mark.parametrize(
    ("frame", "options", "message"),
    [
        (VISITS[:0], {}, "the DataFrame has no rows"),
        (VISITS, {}, r"the DataFrame:\s+the table has no column 'label'"),
        (VISITS, {"sheet": "a"}, "the DataFrame is not a workbook"),
        (VISITS, {"labels_sheet": "a"}, "the DataFrame is not a workbook"),
        (VISITS.set_index("patient", drop=False), {}, "cannot read the DataFrame: .*patient"),
    ],
)
def test_invalid_dataframes_raise_descriptive_errors(preview_table, frame, options, message):
    with pytest.raises(TrajdistError, match=message):
        preview_table(frame, **options)
