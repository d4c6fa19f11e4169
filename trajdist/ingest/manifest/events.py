"""Parse --event-time and --event-offset columns into the time from each row to its event."""

import numpy as np
import pandas as pd

from trajdist.errors import TrajdistError
from trajdist.ingest.options import EventColumn, PackOptions
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import Cells
from trajdist.ingest.tables.times import ParsedTimes, read_times

MAX_DAYS_FROM_EVENT = 60 * 365


def read_time_to_event(
    table: Table, options: PackOptions, image_times: ParsedTimes, event: EventColumn
) -> Cells:
    """Return the time from each row to its series' event: infinite if none, NaN if unknown.

    Invalid and inconsistent cells are reported to `table`. Rows that --where excludes can still
    supply the event.
    """
    # The event may be recorded only in a row that --where excludes.
    unfiltered_table = table.copy_without_filters()
    series_ids = unfiltered_table.compute_series_ids(options.patient, options.series)
    has_value = unfiltered_table.read_nullable_column(event.column, options.missing) != ""
    has_event = has_value.groupby(series_ids).transform("any").loc[table.row_indices]
    if event.is_offset:
        time_to_event = _read_event_offsets(
            table, event.column, options, image_times, series_ids.loc[table.row_indices]
        )
        is_unknown = time_to_event.isna()
    else:
        event_times = read_times(unfiltered_table, event.column, options)
        time_to_event = _compute_time_until_event(
            unfiltered_table, event.column, event_times, image_times, series_ids
        )
        if options.time_backwards:
            time_to_event = -time_to_event
        is_unknown = time_to_event.isna() & image_times.values.notna()
    is_unknown &= has_event & ~has_value.loc[table.row_indices]
    table.reject_rows(
        table.read_column(event.column)[is_unknown],
        "this series has an event, but this row has no event time",
    )
    return time_to_event.where(has_event, np.inf)


def _compute_time_until_event(
    unfiltered_table: Table,
    column_name: str,
    event_times: ParsedTimes,
    image_times: ParsedTimes,
    series_ids: Cells,
) -> Cells:
    """Subtract each image's time from the event time of its series.

    This reports series with several event times, and dates more than `MAX_DAYS_FROM_EVENT` from the
    event. It raises if only one of the columns has dates, if no image has a time, or if the event
    times are only 0 and 1.
    """
    if event_times.values.count() and event_times.are_dates != image_times.are_dates:
        raise TrajdistError(
            f"--event-time {column_name!r} and --time must be both dates or both numbers. For "
            "the time from each image to the event, use --event-offset."
        )
    if not image_times.values.count():
        raise TrajdistError(
            f"no image has a time. If {column_name!r} is relative to the image, use --event-offset."
        )
    if set(event_times.values) == {0, 1}:
        raise TrajdistError(
            f"{column_name!r} contains only 0 and 1, so it is a --label, not a time"
        )
    cells = unfiltered_table.read_column(column_name)
    times_by_series = event_times.values.groupby(series_ids)
    unfiltered_table.reject_rows(
        cells[times_by_series.transform("max") > times_by_series.transform("min")],
        f"{column_name!r} differs within one series (for relative times, use --event-offset)",
    )
    row_times = pd.DataFrame(
        {
            "utc": event_times.values.where(event_times.has_utc_offset),
            "local": event_times.local_times,
        }
    )
    event_by_row = row_times.groupby(series_ids).transform("min").loc[image_times.values.index]
    # An image without a time of day may follow that day's event, so compare it with the date only.
    is_precise = image_times.has_time_of_day | (not image_times.are_dates)
    local_event_times = event_by_row["local"].where(is_precise, event_by_row["local"] // 1)
    # Time zones apply only if both the event and the image have one.
    utc_difference = event_by_row["utc"] - image_times.values.where(image_times.has_utc_offset)
    time_to_event = utc_difference.fillna(local_event_times - image_times.local_times)
    if image_times.are_dates:
        distant_cells = cells.loc[time_to_event.index[time_to_event.abs() > MAX_DAYS_FROM_EVENT]]
        unfiltered_table.reject_rows(
            distant_cells,
            "the event is decades from the image (--missing declares a missing value)",
        )
    return time_to_event


def _read_event_offsets(
    table: Table,
    column_name: str,
    options: PackOptions,
    image_times: ParsedTimes,
    series_ids: Cells,
) -> Cells:
    """Return the offset from each image to the event, and report those that increase over time.

    Raises:
        TrajdistError: If the column contains dates, or never changes between visits.
    """
    offsets, cells = read_times(table, column_name, options), table.read_column(column_name)
    if offsets.are_dates:
        raise TrajdistError(f"{column_name!r} contains dates, so give it as --event-time")
    # The offsets and --time may have different units, so only the direction is checked.
    forward_times = (-image_times.values if options.time_backwards else image_times.values).dropna()
    forward_times = forward_times.sort_values(kind="stable")
    is_later_visit = forward_times.groupby(series_ids).diff() > 0
    offset_changes = (
        offsets.values.loc[forward_times.index].groupby(series_ids).diff()[is_later_visit].dropna()
    )
    table.reject_rows(
        cells.loc[offset_changes.index[offset_changes > 0].sort_values()],
        "the offset to the event increases with time. Offsets must count from the image to the "
        "event; if --time does so too, add --time-backwards",
        is_skippable=False,
    )
    if len(offset_changes) and not offset_changes.any():
        raise TrajdistError(
            f"{column_name!r} is the same at every visit, so it is not relative to the image. If "
            "it is on the scale of --time, use --event-time instead of --event-offset."
        )
    return offsets.values
