"""--skip-bad drops rows. It never changes the label of another row, or chooses a format."""

import pytest

from trajdist.errors import TrajdistError

EVENTS = "patient,time,image,icu\np,0,a,\nq,0,b,7\n"
FINDINGS = "patient,time,image,label\np,0,a,Mass\nq,0,b,Effusion\n"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (FINDINGS + "p,0,a,Effusion\n", {"finding": "Effusion", "time": "none"}, "different label"),
        ("patient,time,image,label\np,0,a,\np,0,a,1\n", {}, "different label"),
        (FINDINGS + "p,0,a,Effusion,left\n", {"finding": "Effusion"}, "may contain a label"),
        (EVENTS + "p,1,c,5,note\n", {"event_time": ["icu"]}, "may contain a label"),
        (EVENTS + ",1,c,5\n", {"event_time": ["icu"]}, "would lose its event"),
    ],
)
def test_rows_that_affect_other_labels_are_not_skipped(preview_table, text, options, message):
    with pytest.raises(TrajdistError, match=message):
        preview_table(text, skip_bad=True, **options)


def test_exact_repeats_and_footers_are_skipped(preview_table):
    index = preview_table(EVENTS + "q,0,b,7\nExported today\n", event_time=["icu"], skip_bad=True)
    assert sorted(index.labels[:, 0]) == [0, 1]


@pytest.mark.parametrize(
    "columns",
    [
        {"time": ["2019", "2020", "2021", "2020-03-05"]},
        {"time": ["2019", "2020", "2021", "5 März 2020"]},
        {"time": ["2019", "5 März 2020", "6 März 2020", "7 Mai 2020"]},
        {"time": ["0", "V01", "V02"]},
        {"label": ["0", "0", "0", "cancer", "cancer"]},
        {"label": ["1", "2", "3", "none"]},
        {"label": ["1", "2", "3", "4a"]},
        {"label": ["1", "2", "4", "1.5", "2.7"]},
    ],
)
def test_skip_bad_does_not_select_a_format(preview_columns, columns):
    with pytest.raises(TrajdistError, match="cannot use") as error:
        preview_columns(columns, skip_bad=True)
    assert "--skip-bad" not in str(error.value)


def test_skip_bad_drops_bare_years_among_dates(preview_columns):
    index = preview_columns({"time": ["2020-03-01", "2019", "2020-03-05"]}, skip_bad=True)
    assert (index.times.tolist(), index.schema.times_are_days) == ([0, 4], True)


@pytest.mark.parametrize(("labels", "scope"), [("001", "visit"), (["1", "", "1"], "outcome")])
def test_the_label_scope_includes_skipped_rows(preview_columns, labels, scope):
    index = preview_columns({"label": labels, "image": ["a", "b", ""]}, skip_bad=True)
    assert (len(index.labels), index.schema.label_scope) == (2, scope)


@pytest.mark.parametrize(
    "columns", [{"label": ["0", "#REF!", "0", "0", "1"]}, {"time": ["0", "?", "9", "0", "1"]}]
)
def test_skip_bad_drops_entire_series_with_unknown_onset(preview_columns, columns):
    columns = {"patient": "pppqq", "time": "01901", "label": "01001"} | columns
    index = preview_columns(columns, horizon=2, skip_bad=True)
    assert index.target.format_labels(index.labels) == ["label_within_2", "blank"]
