import pandas as pd
import pytest

from trajdist.errors import TrajdistError

IMAGES = """patient,time,image
007,2020-01-01 09:30,x/a.png
007,2020-02-01 10:00,x/b.png
8,2020-01-01 11:00,y/c.png
"""


@pytest.fixture
def join_labels(preview_table, tmp_path):
    def read_joined_labels(text, **options):
        (tmp_path / "labels.csv").write_text(text)
        index = preview_table(IMAGES, labels=tmp_path / "labels.csv", val=0, test=0, **options)
        patients_by_image_count = sorted(
            range(2), key=lambda patient: -(index.patient_indices == patient).sum()
        )
        return [
            index.target.format_labels(index.labels[index.patient_indices == patient])
            for patient in patients_by_image_count
        ]

    return read_joined_labels


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("Patient;Label\n8;0\n007;1\n9;1\n", {}, [["1", "1"], ["0"]]),
        ("patient,label\n007,1\n007,1.0\n", {}, [["1", "1"], ["blank"]]),
        ("image,label\nb,1\na,0\nc.png,1\n", {}, [["0", "1"], ["1"]]),
        ("patient,time,label\n007,1 Feb 2020,1\n8,1 Jan 2020,0\n", {}, [["blank", "1"], ["0"]]),
        (
            "MRN,ICU\n8,no\n007,yes\n",
            {"join": ["patient=MRN"], "label": ["icu"]},
            [["yes"] * 2, ["no"]],
        ),
    ],
)
def test_labels_are_joined_from_a_second_table(join_labels, text, options, labels):
    assert join_labels(text, **options) == labels


def test_rows_without_a_match_are_counted(join_labels, capsys):
    join_labels("patient,label\n8,0\n9,1\n")
    assert "2 of 3 images have no row there, and 1 of its 2 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("patient,label\n7,1\n8,0\n", "leading zeros.*row 2: 007"),
        ("patient,label\n8,1\n8,0\n", "several rows of the labels match.*row 4"),
        ("patient,label\n8,0\n\n007,0.5\n", r"row 2 \(row 4 of the labels\): 0.5"),
        ("patient,label\n1,1\n", "no row of .* matches"),
        ("patient,time,label\n8,2020-01-01,1\n007,2021-01-01,0\n9,2020-01-01,0\n", "most rows"),
        ("mrn,label\n8,1\n", "--join"),
        ("patient,icu\n8,1\n", "no column 'label'"),
    ],
)
def test_invalid_joins_raise_descriptive_errors(join_labels, text, message):
    with pytest.raises(TrajdistError, match=f"(?s){message}"):
        join_labels(text)


def test_labels_are_joined_from_a_second_sheet(preview_table, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as workbook:
        images = pd.DataFrame({"patient": [1, 1], "time": [0, 1], "image": [*"ab"]})
        images.to_excel(workbook, sheet_name="Images", index=False)
        outcomes = pd.DataFrame({"patient": [1], "label": [True], "split": ["test"]})
        outcomes.to_excel(workbook, sheet_name="Outcomes", index=False)
    index = preview_table(path, labels_sheet="outcomes")
    assert index.target.format_labels(index.labels) == ["true", "true"]
    assert index.list_splits() == ["test"]


def test_patient_without_a_matching_row_has_unknown_event_status(join_labels):
    assert join_labels("patient,died\n8,\n", event_time=["died"]) == [["blank"] * 2, ["0"]]


def test_timestamps_are_joined_by_local_date(preview_columns, tmp_path):
    (tmp_path / "l.csv").write_text("time,label\n2020-01-05,0\n2020-01-06,1\n")
    assert (
        preview_columns({"time": ["2020-01-06T07:00+09:00"]}, labels=tmp_path / "l.csv").labels == 1
    )


def test_conflicting_shared_columns_are_rejected(preview_columns, tmp_path):
    (tmp_path / "l.csv").write_text("patient,label,split\np,1,test\n")
    with pytest.raises(TrajdistError, match=r"disagree:\n *row 2: train versus test"):
        preview_columns({"split": ["train"]}, labels=tmp_path / "l.csv")
