import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trajdist.cohort.summary import summarize_cohort
from trajdist.data import windows
from trajdist.errors import TrajdistError
from trajdist.ingest.tables.numbers import parse_number

TIMESTAMPS = pd.to_datetime(["2019-12-31 00:00:00", "2020-01-02 12:00:00", "2020-09-01 18:45:00"])
DATE_FORMATS = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%Y%m%d",
    "%Y%m%d.0",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%-m/%-d/%y",
    "%d-%b-%y",
    "%d%b%Y",
    "%B %-d, %Y",
    "%a, %d %b %Y",
    "%dth %B %Y",
]
DATE_TIME_FORMATS = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y-%m-%d %H:%M:%S.%f+02:00",
    "%d.%m.%Y %H:%M",
    "%m/%d/%Y %-I:%M %p",
    "%Y%m%d%H%M%S",
    "%Y%m%d%H%M%S.%f-0500",
    "%Y%m%d%H%M",
    "%Y%m%d %H%M%S",
    "%Y:%m:%d %H:%M:%S",
]


@pytest.mark.parametrize("time_format", DATE_FORMATS + DATE_TIME_FORMATS)
def test_common_date_formats_are_parsed(preview_columns, time_format):
    index = preview_columns({"time": TIMESTAMPS.strftime(time_format)})
    assert index.times.tolist() == (
        [0, 2, 245] if time_format in DATE_FORMATS else [0, 2.5, 245.78125]
    )
    assert index.schema.times_are_days


@pytest.mark.parametrize(
    ("cells", "options", "expected_times"),
    [
        (["01/02/2020", "01/03/2020"], {"date_order": "dmy"}, [0, 29]),
        (["01/02/2020", "01/03/2020"], {"date_order": "mdy"}, [0, 1]),
        (["20-01-02", "20-01-05"], {"date_order": "ymd"}, [0, 3]),
        (["01/01/2020", "02/02/2020"], {}, [0, 32]),
        (["2020-01-01", "3 Jan 2020", "20200105"], {}, [0, 2, 4]),
        (["2020-01-01 12:00+05:30", "2020-01-01 06:30-03:00"], {}, [0, 0.125]),
        (["2020-01", "2020-03"], {}, [0, 60]),
        (["2020.25", "2021.01"], {}, [0, 0.76]),
        (["-1,5", "1.234,5"], {}, [0, 1236]),
        (["0.5", "1,234"], {}, [0, 1233.5]),
        (["0", "1 234"], {}, [0, 1234]),
        (["0", "1,234"], {"decimal": ","}, [0, 1.234]),
        (["0", "1.234"], {"separator": ","}, [0, 1.234]),
        (["-3", "0"], {"time_backwards": True}, [0, 3]),
        (["4", "?", "-1.0"], {"missing": ["?", "time=-1"]}, [0, np.nan, np.nan]),
        (["4", "-1"], {"missing": ["label=-1"]}, [0, 5]),
    ],
)
def test_format_is_determined_by_the_column_or_an_option(
    preview_columns, cells, options, expected_times
):
    np.testing.assert_equal(
        preview_columns({"time": cells}, **options).times.tolist(), expected_times
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2020", "01/03/2020"], "ambiguous format.*--date-order.*row 2: 01/02/2020"),
        (["15/03/20", "16/03/20"], "ambiguous format.*--date-order"),
        (["13/01/2020", "14/01/2020", "01/15/2020"], "mixes two formats.*row 4"),
        (["0", "1,234"], "ambiguous format.*--decimal.*row 3: 1,234"),
        (["0", "1.234"], "ambiguous format.*--decimal"),
        (["2020-01-01 12:00Z", "2020-01-01 13:00"], "no zone.*row 3"),
    ],
)
def test_skip_bad_does_not_suppress_ambiguous_time_errors(preview_columns, cells, message):
    with pytest.raises(TrajdistError, match=f"(?s){message}"):
        preview_columns({"time": cells}, skip_bad=True)


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "2", "inf"],
        ["1", "2", "2020-01-01"],
        ["2020-01-01", "2020-01-02", "43831"],
        ["20200101", "20200102", "20200231"],
        ["2020-01-01", "2020-01-02", "2020-01-03 25:00"],
    ],
)
def test_time_in_a_different_format_is_rejected(preview_columns, cells):
    with pytest.raises(TrajdistError, match=f"not a valid (date|number).*\n *row 4: {cells[2]}"):
        preview_columns({"time": cells})


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_parse_number_round_trips(number):
    assert parse_number(repr(number), ".") == number
    assert parse_number(repr(number).replace(".", ","), ",") == number


def test_undated_images_are_snapshots_only_and_counted(preview_columns):
    index = preview_columns({"time": ["", "3", "NA", "1", "2"], "label": "20211"})
    summary = summarize_cohort(index)
    assert [summary[name] for name in ("images", "visits", "undated")] == [5, 3, 2]
    for selection in (
        windows.select_training_rows(index, np.array([0]), 3, 0, 0),
        windows.select_scoring_rows(index, np.array([0]), 3),
    ):
        assert selection.in_trajectory.tolist() == [True, True, True, False, False]
        assert selection.trajectory_label[0] == 0


def test_time_column_is_optional(preview_table):
    index = preview_table("patient,image,label\na,1,0\na,2,1\n", time="none")
    assert [summarize_cohort(index)[count] for count in ("trajectories", "undated")] == [0, 2]
