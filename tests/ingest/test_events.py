"""Event times. Images taken at or after the event show it, so they are not used to predict it."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support import build_smoke_config, invoke_cli, pack_rows, train_in_process
from trajdist.data import windows
from trajdist.data.loader import load_batches
from trajdist.data.planner import BatchPlanner
from trajdist.errors import TrajdistError
from trajdist.training.setup import resolve_training_data

DATES = ["2020-01-01", "2020-01-02", "2020-01-03", "2020-01-04"]
EVENT_TIME, EVENT_OFFSET = {"event_time": ["icu"]}, {"event_offset": ["icu"]}


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"icu": "2222"}, EVENT_TIME),
        ({"icu": ["", "", "", "2"]}, EVENT_TIME),
        ({"time": DATES, "icu": ["3 Jan 2020"] * 4}, EVENT_TIME),
        ({"time": DATES, "icu": ["2020-01-03 15:00"] * 4}, EVENT_TIME),
        ({"time": ["2020-01-01 09:00", *DATES[1:]], "icu": ["2020-01-03 15:00"] * 4}, EVENT_TIME),
        ({"time": [f"{day}T07:00+09:00" for day in DATES], "icu": ["2020-01-03"] * 4}, EVENT_TIME),
        (
            {"time": [f"{day}T07:00Z" for day in DATES], "icu": ["2020-01-03T09:00+02:00"] * 4},
            EVENT_TIME,
        ),
        ({"time": "3210", "icu": "1111"}, EVENT_TIME | {"time_backwards": True}),
        ({"time": ["0", "1", "2", ""], "icu": "2222"}, EVENT_TIME),
        ({"time": DATES, "icu": [48, 24, 0, -24]}, EVENT_OFFSET),
    ],
)
def test_post_event_images_are_not_scored(preview_columns, columns, options):
    index = preview_columns(columns | {"label": "1111"}, **options)
    labels = index.get_snapshot_labels(np.arange(4))
    assert index.target.format_labels(labels) == ["1", "1", "blank", "blank"]
    selection = windows.select_scoring_rows(index, np.array([0]), max_visits=16)
    assert selection.in_trajectory.tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"icu": ["", ""]}, EVENT_TIME, "positive, but its event has no time"),
        ({"icu": "21"}, EVENT_TIME, "differs within one series.*--event-offset"),
        ({"icu": DATES[:1] * 2}, EVENT_TIME, "both dates or both numbers"),
        ({"icu": DATES[:1] * 2}, EVENT_OFFSET, "give it as --event-time"),
        ({"icu": "55"}, EVENT_OFFSET, "same at every visit"),
        ({"icu": "12"}, EVENT_OFFSET, "increases with time.*--time-backwards"),
        ({"icu": ["1", ""]}, EVENT_OFFSET, "this row has no event time.*row 3"),
        ({"icu": "01"}, EVENT_TIME, "only 0 and 1"),
        ({"time": DATES[:2], "icu": ["1900-01-01"] * 2}, EVENT_TIME, "decades"),
    ],
)
def test_invalid_events_raise_descriptive_errors(preview_columns, columns, options, message):
    with pytest.raises(TrajdistError, match=f"(?s){message}"):
        preview_columns(columns | {"label": "11"}, **options)


def test_event_in_a_filtered_row_applies_to_its_series(preview_table):
    text = "patient,time,image,view,icu\na,1,x,LAT,5\na,1,y,PA,\na,9,z,PA,\nb,1,w,PA,\n"
    index = preview_table(text, where=["view=PA"], **EVENT_TIME)
    actual = sorted(zip(index.time_to_event, index.labels[:, 0], strict=True))
    assert actual == [(-4, 1), (4, 1), (np.inf, 0)]
    index_with_invalid_event = preview_table(
        text.replace("LAT,5", "LAT,5th"), skip_bad=True, **EVENT_TIME
    )
    assert index_with_invalid_event.labels.tolist() == [[0]]


def test_formula_error_is_not_read_as_no_event(preview_table, tmp_path):
    table = pd.DataFrame({"patient": [*"abcd"], "time": 0, "image": [*"wxyz"]})
    table.assign(icu=["#REF!", "=1+1", 5, None]).to_excel(tmp_path / "a.xlsx", index=False)
    with pytest.raises(TrajdistError, match=r"row 2: #REF!\n *row 3: #UNCALCULATED!\n *Correct"):
        preview_table(tmp_path / "a.xlsx", **EVENT_TIME)


def test_loss_and_metrics_exclude_post_event_images(tmp_path, capsys):
    events = {"early": 0, "late": 2, "never": ""}
    rows = [(name, day, event) for name, event in events.items() for day in range(3)]
    cohort = pack_rows(tmp_path, rows, ("patient", "time", "icu"), event_time=["icu"])
    config = build_smoke_config(cohort, tmp_path / "run", {"train.steps": 1})
    (batch,) = load_batches(
        BatchPlanner(resolve_training_data(config, [cohort]), config, 0, 1).plan_training_steps,
        [0],
        config,
        torch.device("cpu"),
    )
    assert sorted(batch.labels.nan_to_num(-1).flatten().tolist()) == [-1] * 4 + [0] * 3 + [1] * 2
    assert sorted(batch.trajectory_labels.flatten().tolist()) == [0, 1]

    assert "show prognosis" in invoke_cli("evaluate", train_in_process(config), "--split", "train")
    metrics = json.loads((config.out / "eval/train/metrics.json").read_text())
    assert [metrics[name]["labelled"] for name in ("all", "first", "trajectory")] == [5, 2, 2]
    table = pd.read_csv(config.out / "eval/train/predictions.csv").sort_values("image")
    assert table["before_event"].tolist() == [0, 0, 0, 1, 1, 0, 1, 1, 1]
    assert (table["label"].notna() == table["before_event"]).all()


def test_results_without_events_are_described_as_association(finished_run, cohort, tmp_path):
    for arguments in (["inspect", cohort.location], ["evaluate", finished_run, "--out", tmp_path]):
        option = ["--contact-sheet", tmp_path / "sheet.png"] * (arguments[0] == "inspect")
        assert "association, and not prognosis" in invoke_cli(*arguments, *option)
