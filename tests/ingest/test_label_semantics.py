"""The positive class, the label's name and scope, and labels in other programs' syntax."""

import numpy as np
import pytest

from trajdist.cohort.summary import format_cohort_summary, summarize_cohort
from trajdist.data import windows
from trajdist.errors import TrajdistError

CODED_GRADES = ["0: 0", "2: 2", ".: Missing Form/Incomplete Workbook", "1: 1", "9: Unknown", "."]


def get_label_names(index):
    return index.target.format_labels(index.labels)


@pytest.mark.parametrize(
    "labels",
    [
        ("died", "survived"),
        ("cancer", "control"),
        ("1", "2"),
        ("benign", "normal"),
        ("0: dead", "1: alive"),
        ("1: dead", "0: alive"),
        ("-1", "0"),
        ("equivocal", "negative"),
        ("not detected", "normal"),
    ],
)
def test_positive_is_required_unless_the_names_determine_it(preview_columns, labels):
    with pytest.raises(TrajdistError, match="--positive which of"):
        preview_columns({"label": labels}, skip_bad=True)
    index = preview_columns({"label": labels}, positive=labels[0].upper())
    assert index.labels[:, 0].tolist() == [1, 0]
    assert summarize_cohort(index)["positive_class"] == labels[0]


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["edema", "no edema"], {}),
        (["1", "-1"], {}),
        (["1: Yes", "2: No"], {}),
        (["0: Cancer", "1: Normal"], {}),
        (["0: Dead", "1: Alive"], {"positive": "0"}),
        (["1: Dead", "2: Alive"], {"positive": "dead"}),
        (["1: Yes", "2: No"], {"positive": "1: Yes"}),
    ],
)
def test_positive_class_is_inferred_or_selected_by_code_or_description(
    preview_columns, labels, options
):
    assert preview_columns({"label": labels}, **options).labels[:, 0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"label": ["pleural effusion"]}, "pleural effusion"),
        ({"label": ["Pleural_Effusion"], "label_name": "Effusion"}, "effusion"),
        ({"label": ["findings"], "finding": "Mass"}, "mass"),
        ({"label": ["findings"]}, None),
        ({"event_time": ["ICU"], "follow_up": "ICU", "task": "survival"}, "icu"),
        ({}, None),
    ],
)
def test_the_label_name_is_stored(preview_columns, options, expected):
    columns = {"Pleural_Effusion": "01", "findings": ["Mass|Edema", "Edema"], "ICU": "55"}
    assert preview_columns(columns, **options).label_name == expected


def test_label_derived_from_an_event_has_the_event_name(preview_table):
    assert (
        preview_table("patient,time,image,ICU\np,0,a,5\n", event_time=["icu"]).label_name == "icu"
    )


def test_label_name_renames_a_finding_but_not_several(preview_columns):
    columns = {"label": ["Mass|Edema", "Edema"]}
    index = preview_columns(columns, finding="Mass", label_name="Tumour")
    assert index.target.finding == "tumour"
    summary = format_cohort_summary(summarize_cohort(index))
    assert "'tumour'.\nThe task is binary, and the positive class is '1'" in summary
    with pytest.raises(TrajdistError, match="--label-name names one label"):
        preview_columns(columns, label_name="Tumour")


@pytest.mark.parametrize(
    "labels",
    [
        ["['Effusion', 'Mass, left']", "[]", "['Mass, left']", ""],
        ['["Effusion","Mass, left"]', '["No Finding"]', '["Mass, left"]', "[nan]"],
        ["['Effusion' 'Mass, left']", "No Finding", "[np.str_('Mass, left')]", "nan"],
        ["('Effusion', 'Mass, left')", "()", "{'Mass, left'}", ""],
    ],
)
def test_python_lists_are_findings(preview_columns, labels):
    index = preview_columns({"label": labels})
    assert index.target[:2] == ("multilabel", ["effusion", "mass, left"])
    np.testing.assert_equal(index.labels, [[1, 1], [0, 0], [0, 1], [np.nan] * 2])


def test_a_truncated_python_list_is_rejected(preview_columns):
    with pytest.raises(TrajdistError, match=r"Python lists, but this is not one:\n *row 3"):
        preview_columns({"label": ["['Mass', 'Edema']", "['Mass', 'Ede"]})


def test_python_lists_of_one_item_are_findings(preview_columns):
    index = preview_columns({"label": ["['Mass']", "[]", "['Edema']"]})
    assert get_label_names(index) == ["mass", "no finding", "edema"]


@pytest.mark.parametrize(
    "options", [{}, {"task": "ordinal"}, {"task": "regression"}, {"grades": "0: 0,1: 1,2: 2"}]
)
def test_coded_values_and_coded_missing_values_are_parsed(preview_columns, options):
    index = preview_columns({"label": CODED_GRADES}, **options)
    assert get_label_names(index) == ["0", "2", "blank", "1", "blank", "blank"]


def test_coded_grades_are_ordered_by_code_or_by_grades(preview_columns):
    columns = {"label": ["2: Severe", "0: None", "7: Artefact", "1: Mild"]}
    for options in ({"task": "ordinal"}, {"grades": "none,mild,severe"}):
        index = preview_columns(columns, missing=["7"], **options)
        np.testing.assert_equal(index.labels[:, 0], [2, 0, np.nan, 1])


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["no", "Unknown"], {}),
        (["no", "?"], {}),
        (["no", "yes", "unknown"], {}),
        (["no", "yes", "unbekannt"], {}),
        (["benign", "malignant", "not assessed"], {}),
        (["0: normal", "1: cancer", "9: not readable"], {}),
        (["0: none", "1: mild", "9: ungradable"], {"task": "ordinal"}),
        (["0: none", "1: mild", "9: ungradable"], {"task": "regression"}),
        (["Mass|Edema", "Edema", "unknown"], {"finding": "Mass"}),
    ],
)
def test_missing_value_marker_does_not_become_a_class(preview_columns, labels, options):
    with pytest.raises(TrajdistError, match="--missing"):
        preview_columns({"label": labels}, skip_bad=True, **options)
    index = preview_columns({"label": labels}, missing=labels[-1:], label_scope="visit", **options)
    np.testing.assert_equal(index.labels[-1], [np.nan])
    assert not np.isnan(index.labels[:-1]).any()


def test_unknown_is_a_class_only_when_declared(preview_columns):
    index = preview_columns({"label": ["no", "yes", "unknown"]}, task="multiclass")
    assert get_label_names(index) == ["no", "yes", "unknown"]
    columns = {"label": ["no", "unknown"]}
    with pytest.raises(TrajdistError, match="--positive which of"):
        preview_columns(columns, task="binary")
    assert preview_columns(columns, positive="unknown").target.positive_class == "unknown"


@pytest.mark.parametrize(("scope", "trajectory_count"), [("visit", 0), ("outcome", 2)])
def test_labels_only_at_first_visits_need_a_scope(preview_columns, scope, trajectory_count):
    columns = {"patient": "ppqqr", "label": ["1", "", "0", "", "1"]}
    with pytest.raises(TrajdistError, match=r"2 series .* --label-scope"):
        preview_columns(columns, skip_bad=True)
    summary = summarize_cohort(preview_columns(columns, label_scope=scope))
    assert summary["trajectories"] == trajectory_count
    assert summary["series_cut_to_one_visit"] == 2 - trajectory_count


def test_the_summary_counts_the_trajectories_that_training_uses(preview_columns):
    columns = {"patient": "pppqqqrrss", "label": ["1", "", "", "0", "1", "", "", "", "", "1"]}
    index = preview_columns(columns, val=0, test=0)
    selection = windows.select_training_rows(index, np.arange(4), 16, 0, 0)
    lengths = np.bincount(index.series_indices[selection.rows[selection.in_trajectory]])
    assert summarize_cohort(index)["trajectories"] == (lengths > 1).sum() == 3
