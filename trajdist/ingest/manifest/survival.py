"""Survival labels: whether the event was observed, and the time until it or until censoring."""

import numpy as np
import pandas as pd

from trajdist.errors import TrajdistError
from trajdist.ingest.manifest.events import read_time_to_event
from trajdist.ingest.manifest.labels import Labels
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import Cells
from trajdist.ingest.tables.times import ParsedTimes


def build_survival_labels(
    table: Table,
    options: PackOptions,
    times: ParsedTimes,
    event_labels: Labels,
    time_to_event: Cells | None,
) -> tuple[Labels, Cells]:
    """Combine the event status with the time to the event or to the end of follow-up.

    Args:
        table: The table, to which invalid rows are reported.
        options: The options that name the event and follow-up columns.
        times: The time of each row.
        event_labels: Binary labels, 1 if the event was observed.
        time_to_event: The time from each row to its event, infinite if there is none.

    Returns:
        The labels `(status, duration)`, which are NaN unless the duration is positive, and the
        duration of every row.
    """
    if time_to_event is None:
        raise TrajdistError("--task survival requires a valid --event-time or --event-offset")
    (event,) = options.events
    durations = time_to_event
    if options.follow_up:
        follow_up_column = event._replace(column=options.follow_up)
        follow_up_times = read_time_to_event(table, options, times, follow_up_column)
        durations = durations.where(durations != np.inf, follow_up_times)
    series_ids = table.compute_series_ids(options.patient, options.series)
    status = event_labels.values.iloc[:, 0].groupby(series_ids).transform("max")
    table.reject_rows(
        table.read_column(event.column)[status.notna() & (durations == np.inf)],
        "the row has neither an event time nor a follow-up time (see docs/tasks.md)",
    )
    if event_labels.classes != ["0", "1"]:
        table.report.notes.append(f"{event_labels.classes[1]!r} means that the event was observed.")
    values = pd.DataFrame({"status": status, "duration": durations})
    values.loc[status.isna() | ~(durations > 0)] = np.nan
    return Labels("survival", ["censored", "event"], values, name=event_labels.name), durations
