"""Targets and inputs of early warning, from one patient's table."""

import numpy as np
import pytest

from trajdist.errors import TrajdistError

NAN, INF = np.nan, np.inf
TIMES = {"time": [0, 1, 3, 4, 7]}
LAB_OPTIONS = {"horizon": 2, "event_time": ["e"], "measure": ["lab"]}


@pytest.mark.parametrize(
    ("columns", "options", "targets"),
    [
        ({"e": ["", "", "4", "", ""]}, {"event_time": ["e"]}, [0, 0, 1, NAN, NAN]),
        ({"e": [5, 4, 2, 1, -2]}, {"event_offset": ["e"]}, [0, 0, 1, 1, NAN]),
        ({"e": [""] * 5}, {"event_time": ["e"]}, [0, 0, 0, 0, NAN]),
        ({"e": [""] * 5, "end": "99999"}, {"event_time": ["e"], "follow_up": "end"}, [0] * 5),
        ({"label": "00101"}, {}, [0, 1, NAN, NAN, NAN]),
        ({"label": ["0", "0", "0", "", ""]}, {}, [0, 0, NAN, NAN, NAN]),
        (
            {"time": [7, 6, 4, 3, 0], "label": "00101"},
            {"time_backwards": True},
            [0, 1, NAN, NAN, NAN],
        ),
    ],
)
def test_targets_are_masked_after_the_event_and_without_follow_up(
    preview_columns, columns, options, targets
):
    index = preview_columns(TIMES | columns, horizon=2, **options)
    np.testing.assert_array_equal(index.labels[:, 0], targets)


def test_events_and_findings_each_give_a_target(preview_columns):
    columns = TIMES | {"died": "99999", "label": ["none", "a", "a|b", "b", "b"]}
    index = preview_columns(columns, horizon=2, event_time=["died"], label=["label"])
    assert index.target.classes == ["a_within_2", "b_within_2", "died_within_2"]
    np.testing.assert_array_equal(index.labels[:2], [[1, 0, 0], [NAN, 1, 0]])
    np.testing.assert_array_equal(index.times_until_events[0], [1, 3, 9])


def test_a_value_is_carried_forwards_and_never_backwards(preview_columns):
    columns = TIMES | {"e": "99999", "lab": ["", "2,5", "NA", "<0,5", "-inf"]}
    inputs = preview_columns(columns, **LAB_OPTIONS).inputs
    np.testing.assert_array_equal(inputs.values[:, 0], [NAN, 2.5, 2.5, 0.5, -INF])
    np.testing.assert_array_equal(inputs.measurement_ages[:, 0], [NAN, 0, 2, 0, 0])


def test_late_measurement_is_available_only_from_its_measurement_time(preview_columns):
    columns = TIMES | {"e": "99999", "lab": ["1", "2", "", "", "3"], "at": [-1, 3, "", "", 1]}
    inputs = preview_columns(columns, **LAB_OPTIONS | {"measure": ["lab=at"]}).inputs
    np.testing.assert_array_equal(inputs.values[:, 0], [1, 1, 1, 2, 2])
    np.testing.assert_array_equal(inputs.measurement_ages[:, 0], [1, 2, 4, 0, 3])


def test_a_late_report_of_an_old_value_does_not_replace_a_newer_one(preview_columns):
    columns = {"time": "134", "e": "999", "lab": "121", "at": [0, 0, -3]}
    inputs = preview_columns(columns, **LAB_OPTIONS | {"measure": ["lab=at"]}).inputs
    assert (inputs.values[-1, 0], inputs.measurement_ages[-1, 0]) == (2, 1)


def test_rows_of_one_visit_share_values_and_need_no_image(preview_columns):
    columns = {"time": "001", "image": ["a", "", ""], "e": "999", "lab": "13 ", "Sex": " F "}
    index = preview_columns(columns, static=["sex"], **LAB_OPTIONS)
    assert index.inputs.names == ["lab", "sex=f"]
    assert index.inputs.values.tolist() == [[2, 1]] * 3
    assert index.has_image(np.arange(3)).tolist() == [True, False, False]


def test_inputs_are_aligned_with_model_inputs_by_name(preview_columns):
    inputs = preview_columns(
        {"e": "99", "lab": "12", "sex": "mm"}, static=["sex"], **LAB_OPTIONS
    ).inputs
    aligned_inputs = inputs.align_columns(["sex=f", "sex=m", "lab"], "")
    assert aligned_inputs.values.tolist() == [[0, 1, 1], [0, 1, 2]]
    with pytest.raises(
        TrajdistError, match=r"no input 'crp'\n.*no input 'lab'\n.*the data has sex=m"
    ):
        inputs.align_columns(["crp", "sex=female", "sex=male"], "")


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"lab": ["1", "2", "high"]}, {}, "'lab' is not a valid number"),
        ({"age": "556"}, {"static": ["age"]}, "give it as --measure"),
        ({"time": ["0", "", "2"]}, {}, "a time for every row"),
        ({}, {"measure": ["e"]}, "both an input and an event"),
        ({"e": [72, 48, 24]}, {"event_time": [], "event_offset": ["e"]}, "must have the same unit"),
        ({"patient": ["p", "p", "Total"], "image": "ab "}, {}, "is a summary row"),
        ({}, {"horizon": None}, "require --horizon"),
        ({}, {"horizon": 0}, "above 0"),
        ({}, {"task": "survival"}, "cannot be combined with --task"),
        ({"label": "abc"}, {"event_time": []}, "name it with --finding"),
    ],
)
def test_invalid_early_warning_input_raises_descriptive_errors(
    preview_columns, columns, options, message
):
    with pytest.raises(TrajdistError, match=message):
        preview_columns({"e": "999", "lab": "123"} | columns, **LAB_OPTIONS | options)
