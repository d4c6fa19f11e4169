import numpy as np
import pandas as pd
import pytest

from trajdist.errors import TrajdistError

EXPECTED_FINDINGS = ["effusion, mass", "no finding", "mass", "blank"]


def get_label_names(index):
    return index.target.format_labels(index.labels)


@pytest.mark.parametrize(
    ("labels", "options", "task", "classes"),
    [
        (["1", "1"], {}, "binary", ["0", "1"]),
        (["normal", "Abnormal"], {}, "binary", ["normal", "abnormal"]),
        (["covid", "normal"], {}, "binary", ["normal", "covid"]),
        (["+", "-"], {}, "binary", ["-", "+"]),
        (["sick", "well"], {"positive": "Sick"}, "binary", ["well", "sick"]),
        (["10", "2", "0"], {}, "multiclass", ["0", "2", "10"]),
        (["None", "mild", "MILD", "severe"], {}, "multiclass", ["mild", "none", "severe"]),
        (["4a", "3", "5"], {"task": "multiclass"}, "multiclass", ["3", "5", "4a"]),
        (["0", "1"], {"task": "multiclass"}, "multiclass", ["0", "1"]),
        (["flu, viral", "tb"], {"task": "multiclass"}, "multiclass", ["flu, viral", "tb"]),
    ],
)
def test_task_and_classes_are_inferred(preview_columns, labels, options, task, classes):
    index = preview_columns({"label": labels}, **options)
    assert index.target[:2] == (task, classes)
    assert get_label_names(index) == [name.lower() for name in labels]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"label": ["Effusion|Mass", "No Finding", "Mass", ""]}, {}),
        ({"label": ["MASS | effusion|", "none", " mass", "NA"]}, {}),
        ({"label": ["Effusion; Mass", "normal", "Mass", ""]}, {"task": "multilabel"}),
        ({"label": ["Effusion+Mass", "normal", "Mass", ""]}, {"label_separator": "+"}),
        ({"label": ["['Effusion', 'Mass']", "[]", "['Mass']", ""]}, {"label_separator": ","}),
        (
            {"Mass": ["yes", "no", "Y", "?"], "Effusion": ["1.0", "0", "0", "-1.0"]},
            {"label": ["mass", "effusion"], "missing": ["-1", "?"]},
        ),
    ],
)
def test_finding_lists_and_columns_give_multilabel_or_binary_labels(
    preview_columns, columns, options
):
    index = preview_columns(columns, **options)
    assert (index.target[:2], get_label_names(index)) == (
        ("multilabel", ["effusion", "mass"]),
        EXPECTED_FINDINGS,
    )
    binary_index = preview_columns(columns, finding="Effusion", **options)
    assert (binary_index.target.task, get_label_names(binary_index)) == (
        "binary",
        ["1", "0", "0", "blank"],
    )


def test_parquet_list_column_gives_findings(preview_table, tmp_path):
    lists = [["Effusion", "Mass"], [], ["Mass"], None]
    table = pd.DataFrame({"patient": 1, "time": range(4), "image": range(4), "label": lists})
    table.to_parquet(tmp_path / "a.parquet")
    assert get_label_names(preview_table(tmp_path / "a.parquet")) == EXPECTED_FINDINGS


def test_one_hot_columns_give_multiclass_labels(preview_columns):
    index = preview_columns({"a": "100", "b": "010", "c": "001"}, label=[*"abc"], task="multiclass")
    assert (index.target.task, get_label_names(index)) == ("multiclass", [*"abc"])


@pytest.mark.parametrize(
    ("labels", "scope"), [(["1", "1", ""], "outcome"), ("011", "visit"), (["", "1", ""], "visit")]
)
def test_labels_are_outcomes_only_if_they_repeat_unchanged(preview_columns, labels, scope):
    assert preview_columns({"label": labels}).schema.label_scope == scope


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"label": ["0", "0.5"]}, {}, "not a class.*row 3: 0.5"),
        ({"label": ["no", "n", "maybe"]}, {}, "look like one class"),
        ({"label": ["0", "1", "unsure"]}, {}, "mix numbers and words.*row 4: unsure"),
        ({"label": ["a", "b", "#DIV/0!"]}, {}, "spreadsheet formula error.*row 4: #DIV"),
        ({"label": "012"}, {"task": "binary"}, "two classes"),
        ({"label": "ab"}, {"positive": "c"}, "--positive"),
        ({"label": ["sick", "sick"]}, {}, "needs two classes"),
        ({"label": ["a, b", "a"]}, {}, "a list or one name.*--label-separator"),
        ({"label": ["a|b", "a"]}, {"task": "binary", "finding": "c"}, "no label has the --finding"),
        ({"label": ["a/b", "a"]}, {"finding": "a"}, "looks like a list"),
        ({"label": ["a|b", "a"], "time": "00"}, {}, "differ within one visit"),
        ({"a": ["1", "-1"], "b": "01"}, {"label": [*"ab"]}, "must be 0 or 1.*row 3: -1"),
        ({"a": "11", "b": "01"}, {"label": [*"ab"], "task": "multiclass"}, "exactly one.*row 3"),
        ({"label": ["0|1|0", "1|0|0"]}, {}, "lists of 0 and 1"),
        ({"label": ["mild", "severe"]}, {"task": "ordinal"}, "--grades"),
        ({"label": ["mild", "awful"]}, {"grades": "mild,severe"}, "not one of the grades.*row 3"),
        ({"label": ["1.5", "<0.1"]}, {"task": "regression"}, "row 3: <0.1"),
        ({"label": "00"}, {"task": "survival"}, "requires a valid --event-time"),
        (
            {"label": "00", "e": ["", ""]},
            {"task": "survival", "event_time": ["e"]},
            "nor a follow-up time",
        ),
        (
            {"patient": "pq", "label": ["died", "survived"], "e": "55"},
            {"task": "survival", "event_time": ["e"]},
            "--positive which of",
        ),
        (
            {"e": "55"},
            {"task": "survival", "event_time": ["e"], "time": "none"},
            "use --event-offset",
        ),
        ({"label": range(1001)}, {}, "the limit is 1000 classes"),
    ],
)
def test_invalid_labels_raise_descriptive_errors(preview_columns, columns, options, message):
    with pytest.raises(TrajdistError, match=f"(?s){message}"):
        preview_columns(columns, **options)


@pytest.mark.parametrize(
    ("labels", "options", "classes"),
    [
        (["10", "8"], {"task": "ordinal"}, ["8", "9", "10"]),
        (["1", "0.0"], {"grades": "0,0.5,1"}, ["0", "0.5", "1"]),
        (["Severe", "none"], {"grades": "None, mild,severe"}, ["none", "mild", "severe"]),
    ],
)
def test_ordinal_grades_are_ordered(preview_columns, labels, options, classes):
    index = preview_columns({"label": labels}, **options)
    assert (index.target[:2], index.labels[:, 0].tolist()) == (("ordinal", classes), [2, 0])


def test_regression_values_are_parsed(preview_columns):
    index = preview_columns({"label": ["1,5", "", "-2"]}, task="regression")
    assert get_label_names(index) == ["1.5", "blank", "-2"]


@pytest.mark.parametrize(
    ("columns", "options", "status"),
    [
        ({"end": "555", "last": "999"}, {"event_time": ["end"], "follow_up": "last"}, 1),
        (
            {"end": "555", "last": "999", "label": "010"},
            {"event_time": ["end"], "follow_up": "last"},
            1,
        ),
        ({"end": [""] * 3, "last": "555"}, {"event_time": ["end"], "follow_up": "last"}, 0),
        ({"end": "555", "status": ["no", "", ""]}, {"event_time": ["end"], "label": ["status"]}, 0),
        ({"end": "520", "status": "111"}, {"event_offset": ["end"], "label": ["status"]}, 1),
    ],
)
def test_survival_duration_is_relative_to_each_image(preview_table, columns, options, status):
    table = pd.DataFrame({"patient": "p", "time": [0, 3, 5], "image": [*"abc"]})
    table = table.assign(**{name: list(cells) for name, cells in columns.items()})
    text = table.to_csv(index=False)
    np.testing.assert_equal(
        preview_table(text, task="survival", **options).labels,
        [[status, 5], [status, 2], [np.nan] * 2],
    )
