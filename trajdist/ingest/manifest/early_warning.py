"""The targets of early warning: at each visit, whether each event follows within the horizon."""

import numpy as np
import pandas as pd

from trajdist.errors import TrajdistError
from trajdist.ingest.manifest.events import read_time_to_event
from trajdist.ingest.manifest.labels import Labels
from trajdist.ingest.options import EventColumn, PackOptions
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import Cells, normalize_cell
from trajdist.ingest.tables.times import TIME_DECIMALS, ParsedTimes

# The time from each row to the event (infinite if unobserved), and to the end of follow-up.
EventAndFollowUpTimes = tuple[Cells, Cells]


def read_early_warning_targets(
    table: Table,
    options: PackOptions,
    times: ParsedTimes,
    series_ids: Cells,
    findings: Labels | None,
) -> tuple[Labels, pd.DataFrame]:
    """Build one target for each event column and for the onset of each of `findings`.

    Returns:
        The targets, and the time from each row to each event. A target is 1 if the event follows
        within `options.horizon`. It is NaN from the event on, and if follow-up ends too early.
    """
    forward_times = -times.values if options.time_backwards else times.values
    events: list[tuple[str, EventAndFollowUpTimes]] = []
    for event in options.events:
        event_times = _read_event_and_follow_up_times(
            table, options, times, forward_times, series_ids, event
        )
        events.append((event.column, event_times))
    if findings:
        if findings.task == "binary" and not findings.finding:
            table.report.notes.append(
                f"The event is the first visit with the positive class, {findings.classes[1]!r}."
            )
        events += [
            (name, _compute_onset_and_follow_up_times(values, forward_times, series_ids))
            for name, values in _get_findings_by_name(findings, options).items()
        ]
    horizon = options.horizon or 0
    targets, times_until_events = {}, {}
    for event_name, event_times in events:
        time_to_event, follow_up_time = (values.round(TIME_DECIMALS) for values in event_times)
        name = f"{normalize_cell(event_name).replace(' ', '_')}_within_{horizon:g}"
        if name in targets:
            raise TrajdistError(f"the event {event_name!r} is given twice")
        is_known = (time_to_event > 0) & (np.isfinite(time_to_event) | (follow_up_time >= horizon))
        targets[name] = (time_to_event <= horizon).astype(float).where(is_known)
        times_until_events[name] = time_to_event
        is_post_event = time_to_event <= 0
        table.report.notes.append(
            f"{name}: {series_ids[targets[name] == 1].nunique()} series have a visit within the "
            f"horizon before the event. {is_post_event.sum()} rows are masked from the event on, "
            f"and {(~is_known & ~is_post_event).sum()} for insufficient follow-up."
        )
    names = sorted(targets)
    labels = Labels("early_warning", names, pd.DataFrame(targets)[names])
    return labels, pd.DataFrame(times_until_events)[names]


def _read_event_and_follow_up_times(
    table: Table,
    options: PackOptions,
    times: ParsedTimes,
    forward_times: Cells,
    series_ids: Cells,
    event: EventColumn,
) -> EventAndFollowUpTimes:
    """Return the time from each row to `event`, and to the end of follow-up.

    Follow-up ends at --follow-up, or else at the series' last visit. It is NaN for a series that
    has no row in the joined table that contains the event column.
    """
    time_to_event = read_time_to_event(table, options, times, event)
    follow_up_time = forward_times.groupby(series_ids).transform("max") - forward_times
    if options.follow_up:
        if options.event_time and options.event_offset:
            raise TrajdistError("with --follow-up, give all events as times, or all as offsets")
        follow_up_column = event._replace(column=options.follow_up)
        explicit_time = read_time_to_event(table, options, times, follow_up_column)
        follow_up_time = explicit_time.where(explicit_time != np.inf, follow_up_time)
    if event.is_offset:
        _check_offset_unit(event.column, time_to_event, forward_times, series_ids)
    has_event_row = table.has_matching_row(event.column).groupby(series_ids).transform("any")
    return time_to_event, follow_up_time.where(has_event_row)


def _check_offset_unit(
    column_name: str, time_to_event: Cells, forward_times: Cells, series_ids: Cells
) -> None:
    """Raise if the ranges of `time_to_event` and `forward_times` imply different units.

    The ranges are summed over the series, and may differ by a factor of at most 1.5.
    """
    spans = [
        values.where(np.isfinite(time_to_event))
        .groupby(series_ids)
        .agg(["min", "max"])
        .diff(axis=1)["max"]
        .sum()
        for values in (time_to_event, forward_times)
    ]
    if max(spans) > 1.5 * min(spans):
        raise TrajdistError(f"{column_name!r} and --time must have the same unit as --horizon")


def _compute_onset_and_follow_up_times(
    finding_values: Cells, forward_times: Cells, series_ids: Cells
) -> EventAndFollowUpTimes:
    """Return the time from each row to its series' first positive and last labelled visits.

    The first is infinite if `finding_values` is never 1 in the series.
    """
    positive_times = forward_times.where(finding_values == 1)
    labelled_times = forward_times.where(finding_values.notna())
    onset_times = positive_times.groupby(series_ids).transform("min").fillna(np.inf)
    last_labelled_times = labelled_times.groupby(series_ids).transform("max")
    return onset_times - forward_times, last_labelled_times - forward_times


def _get_findings_by_name(findings: Labels, options: PackOptions) -> dict[str, Cells]:
    """Return each finding's 0/1 column by name. Raise unless the task is binary or multilabel."""
    if findings.task == "multilabel":
        return {name: findings.values[name] for name in findings.classes}
    if findings.task != "binary":
        raise TrajdistError(f"to warn of one of {findings.classes}, name it with --finding")
    return {findings.finding or [*options.label, "label"][0]: findings.values.iloc[:, 0]}
