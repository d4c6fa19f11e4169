"""What the report says about unusual kept columns, data settings and models."""

import re
import shutil

import pytest

import trajdist
from tests.support import STORED_DIRECTORY, pack_rows
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError
from trajdist.metrics.baseline import select_baseline_columns
from trajdist.metrics.characteristics import PatientGroup, compute_characteristics
from trajdist.metrics.kept_columns import match_column_names

COLUMNS = ("patient", "time", "died", "age", "sex", "CD4", "CD4-", "smoker")


@pytest.fixture(scope="module")
def recoded_cohort(tmp_path_factory, use_threads):
    """A test cohort that codes `sex` unlike the development cohort, with similar column names."""
    smoker_values = ["missing"] * 5 + [""] * 7 + ["yes"] * 8
    rows = [
        (
            f"other{index}",
            0,
            ["no", "yes"][index % 2],
            40 + index,
            "female",
            index,
            100 + index,
            value,
        )
        for index, value in enumerate(smoker_values)
    ]
    options = {"label": ["died"], "keep": COLUMNS[3:], "test": 1}
    return pack_rows(tmp_path_factory.mktemp("recoded"), rows, COLUMNS, image_seed=4, **options)


def test_names_that_differ_only_in_case_or_separators_must_match_exactly():
    matches = match_column_names(
        ["T stage", "CD4", "CD4-", "bmi"], ["t_stage", "CD4-", "BMI", "Bmi"]
    )
    assert matches == {"T stage": "t_stage", "CD4-": "CD4-"}


def test_similar_names_and_values_keep_their_own_characteristics(recoded_cohort):
    group = PatientGroup(recoded_cohort, recoded_cohort.get_split_patients("test"))
    rows = compute_characteristics({"Test": group}, recoded_cohort.target, "died")
    assert rows["CD4, mean (SD)"] == {"Test": "9.5 (5.92)"}
    assert rows["CD4-, mean (SD)"] == {"Test": "109.5 (5.92)"}
    assert rows["smoker: missing"] == {"Test": "5 (25.0%)"}
    assert rows["smoker: (blank)"] == {"Test": "7 (35.0%)"}


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((1, 13, 6), ["under 5", "10–13 (50.0%–65.0%)", "6 (30.0%)"]),
        ((4, 10, 6), ["under 5", "10–13 (50.0%–65.0%)", "6 (30.0%)"]),
        ((1, 9, 10), ["under 5", "6–9 (30.0%–45.0%)", "10 (50.0%)"]),
        ((1, 5, 14), ["withheld", "withheld", "14 (70.0%)"]),
    ],
)
def test_characteristics_do_not_reveal_a_small_count_by_subtraction(
    tmp_path, use_threads, counts, expected
):
    sites = "".join(site * count for site, count in zip("abc", counts, strict=True))
    rows = [(index, 0, index % 2, site) for index, site in enumerate(sites)]
    cohort = pack_rows(tmp_path, rows, ("patient", "time", "label", "site"), keep=["site"])
    group = PatientGroup(cohort, cohort.get_split_patients("train"))
    table = compute_characteristics({"All": group}, cohort.target, "label")
    assert [row["All"] for title, row in table.items() if title.startswith("site")] == expected


def test_the_baseline_distinguishes_similar_names(recoded_cohort):
    assert select_baseline_columns(recoded_cohort, recoded_cohort, []) == list(COLUMNS[3:])
    assert select_baseline_columns(recoded_cohort, recoded_cohort, ["CD4"]) == ["CD4"]


@pytest.mark.slow
def test_the_report_names_recoded_columns_and_data_settings(train_run, recoded_cohort, tmp_path):
    run = train_run("limited", {"data.patients": 30, "data.labelled_patients": 20})
    result = trajdist.evaluate(run, data=recoded_cohort, out=tmp_path)
    assert result.metrics["baseline"]["unrecognized_columns"] == ["sex"]
    text = re.sub(r"<[^>]*>", " ", (tmp_path / "report.html").read_text())
    assert "Most values of sex are coded differently" in text
    assert "a random sample of 30 patients. Only 20 random training patients" in text


def test_a_linear_probe_is_not_validated_externally(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY, tmp_path / "stored"))
    rows = [(f"other{index}", 0, index % 2) for index in range(8)]
    size = Cohort("cohort").header.size
    cohort = pack_rows(tmp_path / "other", rows, size=size, image_seed=5, test=0.5)
    with pytest.raises(TrajdistError, match=r"linear probe .* is fitted to the train split"):
        trajdist.evaluate("pretraining/run", data=cohort, external=True)
