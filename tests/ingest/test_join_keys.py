"""Keys for a second table are inferred only if no other choice gives other labels."""

import pytest

from trajdist.errors import TrajdistError

STUDIES = "patient,study,time,image\np,1,0,a\np,2,443,b\n"
EYES = "patient,eye,time,image\np,L,0,a\np,L,1,b\np,R,0,c\np,R,1,d\n"


@pytest.fixture
def join_labels(preview_table, tmp_path):
    def read_joined(manifest, labels, **options):
        (tmp_path / "labels.csv").write_text(labels)
        index = preview_table(manifest, labels=tmp_path / "labels.csv", **options)
        return index.target.format_labels(index.labels), index.schema.label_scope

    return read_joined


@pytest.mark.parametrize("rows", ["p,1,\np,2,1\n", "p,2,1\n"])
def test_a_table_of_studies_needs_its_key(join_labels, rows):
    labels = "patient,study,label\n" + rows
    with pytest.raises(TrajdistError, match="--join patient --join study"):
        join_labels(STUDIES, labels, skip_bad=True)
    assert join_labels(STUDIES, labels, join=["study"]) == (["blank", "1"], "visit")


def test_a_blank_is_filled_from_another_row_only_for_outcomes(join_labels):
    labels = "patient,exam,label\np,1,\np,2,1\n"
    with pytest.raises(TrajdistError, match="is blank in some"):
        join_labels(STUDIES, labels, join=["patient"], skip_bad=True)
    assert join_labels(STUDIES, labels, label_scope="outcome") == (["1", "1"], "outcome")


def test_a_shared_column_that_is_constant_within_a_key_is_not_a_key(join_labels):
    manifest = "patient,sex,time,image\np,F,0,a\np,F,1,b\n"
    assert join_labels(manifest, "patient,sex,label\np,F,1\n") == (["1", "1"], "outcome")


def test_a_baseline_table_needs_its_keys_or_a_scope(join_labels):
    labels = "patient,eye,image,label\np,L,a,0\np,R,c,1\n"
    with pytest.raises(TrajdistError, match=r"--label-scope .* --join patient --join eye"):
        join_labels(EYES, labels, series="eye")
    actual = join_labels(EYES, labels, series="eye", join=["patient", "eye"])
    assert actual == ([*"0011"], "outcome")


def build_tables(left_name, right_name, format_value):
    """Return a manifest with two rows per patient, and labels for each patient's second row."""
    manifest, labels = [f"patient,time,image,{left_name}"], [f"patient,label,{right_name}"]
    for patient in range(12):
        values = [format_value(patient, visit) for visit in range(2)]
        manifest += [
            f"{patient},{visit},x/{patient}-{visit}.png,{values[visit]}" for visit in (0, 1)
        ]
        labels.append(f"{patient},1,{values[1]}")
    return "\n".join(manifest), "\n".join(labels)


@pytest.mark.parametrize(
    ("left_name", "right_name", "format_value"),
    [
        ("study_id", "study", lambda patient, visit: visit),
        ("accession", "exam", lambda patient, visit: 2 * patient + visit),
        ("uid", "exam", lambda patient, visit: f"1.2.{patient}.{visit}"),
        ("day", "reported", lambda patient, visit: f"2020-01-{patient + visit + 10}"),
    ],
)
def test_a_key_with_another_name_is_found(join_labels, left_name, right_name, format_value):
    tables = build_tables(left_name, right_name, format_value)
    with pytest.raises(TrajdistError, match=f"--join patient --join {left_name}={right_name}"):
        join_labels(*tables)
    labels, _ = join_labels(*tables, join=["patient", f"{left_name}={right_name}"])
    assert labels == ["blank", "1"] * 12


def test_an_image_time_or_series_with_another_name_is_found(join_labels):
    with pytest.raises(TrajdistError, match="--join image=file"):
        join_labels(STUDIES, "patient,file,label\np,scans/b.png,1\n")
    manifest = "patient,time,image\np,2020-01-31 09:30,a\np,2020-03-01 10:00,b\n"
    with pytest.raises(TrajdistError, match="--join time=StudyDate"):
        join_labels(manifest, "patient,StudyDate,label\np,20200301,1\n")
    with pytest.raises(TrajdistError, match="--join eye=side"):
        join_labels(EYES + "q,L,0,e\n", "patient,side,label\np,L,1\n", series="eye")


@pytest.mark.parametrize(
    "format_value",
    [
        lambda patient, visit: visit,
        lambda patient, visit: 50 + patient + visit,
        lambda patient, visit: 50 + patient + visit if patient else "-inf",
        lambda patient, visit: patient + visit / 2 + 0.25,
        lambda patient, visit: ["AP", "PA"][(patient + visit) % 2],
    ],
)
def test_measurements_and_categories_that_match_are_not_keys(join_labels, format_value):
    assert join_labels(*build_tables("measured", "last", format_value)) == (["1"] * 24, "outcome")
