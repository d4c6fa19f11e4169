"""Parse --measure and --static columns into the values that were known at each visit."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from trajdist.cohort.format import compute_checksum
from trajdist.errors import TrajdistError
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.numbers import parse_number_candidates
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import (
    Cells,
    map_unique_values,
    normalize_cell,
    normalize_column_name,
)
from trajdist.ingest.tables.times import TIME_DECIMALS, read_numbers

MAX_CATEGORY_COUNT = 50
MAX_ABSOLUTE_VALUE = 1e15
INEQUALITY_PREFIX_PATTERN = r"^[<>≤≥]=?\s*"
INFINITY_LITERALS = {
    sign + word: float(f"{sign}inf") for sign in ("", "+", "-") for word in ("inf", "infinity")
}
# Histories with more distinct values than this are not identical by chance.
DISTINCT_VALUE_THRESHOLD = 8


class TabularInputs(NamedTuple):
    """The model inputs, with one column per input and one row per table row.

    Attributes:
        values: The latest known value, or NaN if there is none.
        ages: The time since that value was measured, which is 0 for static inputs.
    """

    values: pd.DataFrame
    ages: pd.DataFrame


def read_inputs(
    table: Table, options: PackOptions, series_ids: Cells, forward_times: Cells
) -> TabularInputs:
    """Return the value and age of each --measure and --static input at each row.

    `forward_times` are the rows' times, increasing toward later visits. Invalid cells are reported
    to `table`. A column that is given twice, or also as an event, raises `TrajdistError`.
    """
    measurements = [rule.partition("=")[::2] for rule in options.measure]
    input_names = [normalize_column_name(name) for name, _ in measurements]
    input_names += map(normalize_column_name, options.static)
    event_columns = [
        *(event.column for event in options.events),
        *filter(None, [options.follow_up]),
    ]
    event_names = set(map(normalize_column_name, event_columns))
    for name in input_names:
        if input_names.count(name) > 1 or name in event_names:
            raise TrajdistError(f"{name!r} is given twice, or as both an input and an event")
    inputs = [
        _read_measurement_input(table, options, name, offset_name, series_ids, forward_times)
        for name, offset_name in measurements
    ]
    inputs += [_read_static_input(table, options, name, series_ids) for name in options.static]
    values = pd.concat([column.values for column in inputs], axis=1)
    ages = pd.concat([column.ages for column in inputs], axis=1)
    return TabularInputs(values.sort_index(axis=1), ages.sort_index(axis=1))


def compute_history_checksums(
    tabular_inputs: TabularInputs, series_ids: Cells, forward_times: Cells
) -> Cells:
    """Return, for each row, a checksum of the numeric inputs of its whole series.

    Series with at most `DISTINCT_VALUE_THRESHOLD` distinct values are omitted, because another
    patient could have the same values by chance.
    """
    visits = pd.DataFrame({"series": series_ids, "time": forward_times})
    rows = visits.sort_values(["series", "time"]).index
    series_starts = np.flatnonzero(np.diff(series_ids.loc[rows], prepend=-1))
    # One-hot columns are named `COLUMN=CATEGORY`.
    numeric_values = tabular_inputs.values.loc[rows].filter(regex="^[^=]*$")
    histories = np.split(numeric_values.fillna(0).to_numpy(np.float32), series_starts[1:])
    checksums = [
        compute_checksum(history.tobytes()) * (len(np.unique(history)) > DISTINCT_VALUE_THRESHOLD)
        for history in histories
    ]
    row_counts = list(map(len, histories))
    row_checksums = pd.Series(np.repeat(np.array(checksums, np.int64), row_counts), rows)
    return row_checksums[row_checksums != 0]


def _read_measurement_input(
    table: Table,
    options: PackOptions,
    column_name: str,
    offset_column_name: str,
    series_ids: Cells,
    forward_times: Cells,
) -> TabularInputs:
    """Return the most recent value of a measurement at each visit, and its age.

    A value is measured at its row's time plus the offset column, if there is one. It is available
    from the later of the row's time and the measurement time. Simultaneous values are averaged.
    """
    values, measurement_times = _encode_input_column(table, options, column_name), forward_times
    has_value = values.notna().any(axis=1)
    if offset_column_name:
        offset_cells = table.read_nullable_column(offset_column_name, options.missing)
        measurement_times = forward_times + read_numbers(table, offset_cells, options)
        lacks_offset = has_value & measurement_times.isna() & forward_times.notna()
        message = f"{offset_column_name!r} is blank"
        table.reject_rows(table.read_column(column_name)[lacks_offset], message)
        if late_count := (has_value & (measurement_times > forward_times)).sum():
            table.report.notes.append(
                f"{late_count} values of {column_name!r} were measured after their row's time, and "
                "are used only from their measurement time."
            )
    visits = pd.DataFrame({"series": series_ids, "time": forward_times.round(TIME_DECIMALS)})
    availability_times = np.maximum(forward_times, measurement_times).round(TIME_DECIMALS)
    measurements = values.set_axis(range(values.shape[1]), axis=1).assign(
        measured_at=measurement_times, series=series_ids, time=availability_times
    )
    measurements = measurements[has_value].dropna(subset="time")
    newest_times = measurements.groupby(["series", "time"])["measured_at"].transform("max")
    is_newest = measurements["measured_at"] == newest_times
    measurements = measurements[is_newest].groupby(["time", "series"]).mean().reset_index()
    # A value that is reported late must not replace one that was measured more recently.
    running_max_times = measurements.groupby("series")["measured_at"].cummax()
    measurements = measurements[measurements["measured_at"] == running_max_times]
    visits = visits.dropna().sort_values("time")
    latest = (
        pd.merge_asof(visits, measurements, on="time", by="series")
        .set_axis(visits.index)
        .reindex(table.row_indices)
    )
    ages = (latest["time"] - latest["measured_at"]).clip(lower=0)
    return TabularInputs(
        latest[list(range(values.shape[1]))].set_axis(values.columns, axis=1),
        pd.DataFrame(dict.fromkeys(values.columns, ages)),
    )


def _read_static_input(
    table: Table, options: PackOptions, column_name: str, series_ids: Cells
) -> TabularInputs:
    """Return each series' single value in all of its rows, and report series with several."""
    values_by_series = _encode_input_column(table, options, column_name).groupby(series_ids)
    values = values_by_series.transform("max")
    has_conflict = (values > values_by_series.transform("min")).any(axis=1)
    message = (
        f"{column_name!r} differs within one series. If it changes with time, give it as --measure"
    )
    table.reject_rows(table.read_column(column_name)[has_conflict], message)
    return TabularInputs(values, pd.DataFrame(0.0, values.index, values.columns))


def _encode_input_column(table: Table, options: PackOptions, column_name: str) -> pd.DataFrame:
    """Return one numeric column, or a one-hot column named `COLUMN=CATEGORY` per category.

    The input is categorical if `options.categorical` lists it or, if that is None, if most cells
    are not numbers. A bound such as `<5` is read as 5, and a blank as NaN. Invalid numbers are
    reported to `table`, and more than `MAX_CATEGORY_COUNT` categories raise `TrajdistError`.
    """
    cells = table.read_nullable_column(column_name, options.missing)
    normalized_cells = map_unique_values(cells, normalize_cell)
    infinities = normalized_cells.map(INFINITY_LITERALS)
    finite_cells = cells.mask(infinities.notna(), "")
    number_cells = finite_cells.str.replace(INEQUALITY_PREFIX_PATTERN, "", regex=True)
    non_blank_cells = number_cells[number_cells != ""]
    candidates = parse_number_candidates(non_blank_cells, options.decimal)
    number_count = max(numbers.count() for numbers in candidates.values())
    input_name = normalize_column_name(column_name)
    if options.categorical is None:
        is_numeric = 2 * number_count >= len(non_blank_cells)
    else:
        is_numeric = input_name not in options.categorical
    if is_numeric:
        values = read_numbers(table, number_cells, options)
        table.reject_rows(
            cells[values.abs() > MAX_ABSOLUTE_VALUE],
            f"the absolute value must be at most {MAX_ABSOLUTE_VALUE:g}",
        )
        if censored_count := (number_cells != cells).sum():
            table.report.notes.append(
                f"{censored_count} values of {column_name!r} are bounds such as <5, which is read "
                "as 5, or infinite, which is read as the training split's extreme."
            )
        return values.fillna(infinities).to_frame(input_name)
    if not (categories := sorted(set(normalized_cells) - {""})):
        return infinities.astype(float).to_frame(input_name)
    if len(categories) > MAX_CATEGORY_COUNT:
        raise TrajdistError(
            f"{column_name!r} is not numeric and has {len(categories)} categories, such as "
            f"{categories[0]!r}, but the limit is {MAX_CATEGORY_COUNT}"
        )
    table.report.notes.append(f"{column_name!r} has the categories {', '.join(categories)}.")
    indicators = {
        f"{input_name}={category}": normalized_cells == category for category in categories
    }
    return pd.DataFrame(indicators).astype(float).where(normalized_cells != "")
