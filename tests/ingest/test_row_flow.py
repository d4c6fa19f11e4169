"""`row_flow` accounts for every row of the source, on each path that adds or removes rows."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import trajdist
from tests.dicom import write_dicom
from tests.ingest.test_index_shards import build_sample, generate_pixels, write_shard
from tests.support import STORED_DIRECTORY, invoke_cli, pack_feature_bags
from trajdist.cohort.reader import Cohort

SKIPPED = ", skipped by --skip-bad"


def assert_row_flow(cohort, source_row_count, changes):
    row_flow = cohort.header.row_flow
    assert row_flow.source_row_count == source_row_count
    assert list(row_flow.changes.items()) == list(changes.items())
    assert source_row_count + sum(changes.values()) == len(cohort.patient_indices)


@pytest.fixture(autouse=True)
def image_files(tmp_path):
    (tmp_path / "tiles").mkdir()
    for seed, name in enumerate([*"abcdef", "tiles/1", "tiles/2", "tiles/3"]):
        Image.fromarray(generate_pixels(seed)).save(tmp_path / f"{name}.png")


def test_each_removed_row_is_counted_once_without_its_values(pack_inline, tmp_path):
    (tmp_path / "corrupt.png").write_bytes((tmp_path / "a.png").read_bytes()[:200])
    (tmp_path / "copy.png").write_bytes((tmp_path / "a.png").read_bytes())
    rows = [
        "patient,time,image,label,site",
        *["p,0,a,0,x", "p,0,a,0,x", "q,0,b,1,x", "r,0,copy,0,x"],
        *["s,0,absent,1,SECRET", "s,1,c,1,SECRET", "t,0,none,1,x"],
        *["u,0,absent,0,x", "v,0,corrupt,0,x", ",0,absent2,0,x", "w,0,d,0,x,y,z"],
    ]
    cohort = pack_inline("\n".join(rows), where="site!=SECRET", no_image="none", skip_bad=True)
    changes = {
        "excluded by --where": -2,
        "excluded by --no-image": -1,
        "invalid" + SKIPPED: -2,
        "duplicate of another row" + SKIPPED: -1,
        "missing or unreadable image" + SKIPPED: -2,
    }
    assert_row_flow(cohort, 11, changes)
    assert "secret" not in (tmp_path / "cohort0/index.json").read_text().lower()
    assert "has 11 rows:\n  -2 excluded by --where" in invoke_cli("inspect", cohort.location)


@pytest.mark.parametrize(
    ("table", "options", "source_row_count", "changes"),
    [
        ("patient,time,image\np,0,a\nq,0,b\nr,0,c", {"labels": "labels.csv"}, 3, {}),
        (
            "patient,label,image_0,image_1\np,0,a,b\nq,1,c,\nr,1,d,e",
            {"unpivot": "image_{time}"},
            3,
            {"added by --unpivot": 2},
        ),
        (
            "patient,time,image,label\np,0,a,x\np,0,a,y\nq,0,b,x",
            {"merge_rows": True},
            3,
            {"merged by --merge-rows": -1},
        ),
        (
            "patient,time,image,label,side\np,0,a,0,L\np,0,a,1,R",
            {"side": "side", "bilateral": True},
            2,
            {},
        ),
        (
            "patient,time,image,label\np,0,tiles,0\nq,0,b,1",
            {},
            2,
            {"added by directories of tiles": 2},
        ),
        (
            "patient,time,image,label\np,0,a,0\np,1,none,1\nq,0,b,0\nq,2,c,0",
            {"horizon": 1, "no_image": "none"},
            4,
            {"excluded by --no-image": -1},
        ),
        ("part*.csv", {"unpivot": "image_{time}"}, 2, {"added by --unpivot": 2}),
    ],
    ids=["join", "unpivot", "merge", "sides", "tiles", "early warning", "concatenation"],
)
def test_table_options(pack_inline, tmp_path, table, options, source_row_count, changes):
    (tmp_path / "labels.csv").write_text("patient,label\np,0\np,0\nq,1\nunused,1")
    for number, row in enumerate(["p,0,a,b", "q,1,c,d"]):
        (tmp_path / f"part{number}.csv").write_text(f"patient,label,image_0,image_1\n{row}")
    assert_row_flow(pack_inline(table, **options), source_row_count, changes)


def test_dicom_directory_of_volumes(pack_inline, tmp_path):
    for series, position in np.ndindex(2, 3):
        write_dicom(
            tmp_path / f"dicom/{series}-{position}.dcm",
            generate_pixels(3 * series + position).astype(np.uint16),
            PatientID=f"p{series}",
            StudyDate="20200101",
            SeriesInstanceUID=f"1.2.{series + 1}",
            ImagePositionPatient=[0, 0, position],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            PixelSpacing=[1, 1],
        )
    (tmp_path / "dicom/README.txt").write_text("About this export")
    (tmp_path / "dicom/corrupt").write_text("not DICOM")
    changes = {
        "hidden, or not an image": -1,
        "merged into the volume of a series": -4,
        "missing or unreadable image" + SKIPPED: -1,
        "added by slicing volumes": 2,
    }
    assert_row_flow(pack_inline("dicom", volume="axial", slices=2, skip_bad=True), 8, changes)


def test_image_directory(pack_inline, tmp_path):
    (tmp_path / "tiles/notes.txt").write_text("")
    cohort = pack_inline("tiles", patient="path", time="none")
    assert_row_flow(cohort, 4, {"hidden, or not an image": -1})


@pytest.mark.usefixtures("use_threads")
def test_feature_files(tmp_path):
    cohort = pack_feature_bags(tmp_path / "bags", slide_count=4, tile_count=5, width=8)
    slide_count = len(pd.read_csv(tmp_path / "bags/manifest.csv"))
    added_count = len(cohort.patient_indices) - slide_count
    assert_row_flow(cohort, slide_count, {"added by files of features": added_count})


@pytest.mark.usefixtures("use_threads")
def test_indexed_shards(tmp_path):
    write_shard(tmp_path / "part.tar", map(build_sample, range(3)))
    assert_row_flow(Cohort(trajdist.index(tmp_path)), 6, {})


def test_an_older_cohort_has_no_row_flow():
    assert Cohort(STORED_DIRECTORY / "cohort").header.row_flow is None
