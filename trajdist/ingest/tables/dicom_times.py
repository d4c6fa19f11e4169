"""The time of each image in a DICOM directory, from header fields that may be placeholders."""

import re
from contextlib import suppress
from datetime import date

import pandas as pd
from pydicom import Dataset

from trajdist.imaging.dicom_header import get_text
from trajdist.ingest.tables.dates import parse_dates_by_order, split_timestamps
from trajdist.ingest.tables.text import Cells

TIME_SOURCES = ("Acquisition", "Content", "Series", "Study")  # in order of preference
VALID_YEARS = range(1900, 2300)
PLACEHOLDER_DATES = (date(1900, 1, 1), date(1901, 1, 1), date(1970, 1, 1))
MAX_DAYS_FROM_STUDY = 31
MAX_VISIT_GAP_DAYS = 10 / (24 * 60)
DATE_LENGTH = len("YYYYMMDD")
TIME_OF_DAY_PATTERN = re.compile(r"([01]\d|2[0-3])([0-5]\d(([0-5]\d|60)(\.\d+)?)?)?")
UTC_OFFSET_PATTERN = re.compile(r"[-+](0\d|1[0-4])[0-5]\d")


def read_acquisition_time(header: Dataset) -> tuple[str, str]:
    """Return the local time as YYYYMMDD[HHMMSS.F] and its offset as ±HHMM. Both may be empty.

    The date is the first that is not a placeholder in AcquisitionDateTime and then `TIME_SOURCES`.
    The time of day is the first valid one with that date.
    """
    default_offset = get_text(header, "TimezoneOffsetFromUTC").replace(":", "")
    date_time, *offset_parts = re.split("([-+])", get_text(header, "AcquisitionDateTime"))
    candidates = [
        (date_time[:DATE_LENGTH], date_time[DATE_LENGTH:], "".join(offset_parts) or default_offset)
    ]
    for source in TIME_SOURCES:
        date_text = re.sub(r"\D", "", get_text(header, f"{source}Date"))
        time_text = get_text(header, f"{source}Time").replace(":", "")
        candidates.append((date_text, time_text, default_offset))
    study_date = _parse_date(candidates[-1][0])
    candidates = [item for item in candidates if not _is_placeholder(item[0], study_date)]
    if not candidates:
        return "", ""
    best_date = candidates[0][0]
    for date_text, time_text, offset in candidates:
        if date_text == best_date and TIME_OF_DAY_PATTERN.fullmatch(time_text):
            return date_text + time_text, offset if UTC_OFFSET_PATTERN.fullmatch(offset) else ""
    return best_date, ""


def compute_visit_times(fields: pd.DataFrame) -> Cells:
    """Return each image's visit time, as a DICOM timestamp with its UTC offset, if any.

    Consecutive views of one study at most `MAX_VISIT_GAP_DAYS` apart are one visit. A visit has the
    time of its last view, so that it precedes an event only if all views do.

    Args:
        fields: One row per image, with the columns `patient`, `StudyInstanceUID`, and `time` and
            `utc_offset` from `read_acquisition_time`.
    """
    timestamps = fields["time"] + _fill_utc_offsets(fields)
    dated_images = fields.assign(timestamp=timestamps, days=_compute_days_since_epoch(timestamps))
    dated_images = dated_images.dropna(subset="days")
    dated_images = dated_images.sort_values(["patient", "StudyInstanceUID", "days"])
    gap_days = dated_images.groupby(["patient", "StudyInstanceUID"])["days"].diff()
    starts_visit = ~(gap_days <= MAX_VISIT_GAP_DAYS) | (dated_images["StudyInstanceUID"] == "")
    visit_timestamps = dated_images["timestamp"].groupby(starts_visit.cumsum()).transform("last")
    return visit_timestamps.reindex(timestamps.index).fillna(timestamps)


def _parse_date(text: str) -> date | None:
    """Parse an ISO date. Return None if invalid, outside `VALID_YEARS` or a placeholder."""
    with suppress(ValueError):
        parsed = date.fromisoformat(text)
        if parsed.year in VALID_YEARS and parsed not in PLACEHOLDER_DATES:
            return parsed
    return None


def _is_placeholder(text: str, study_date: date | None) -> bool:
    """Return whether the date `text` is invalid or a placeholder.

    1 January is a placeholder if `study_date` is more than `MAX_DAYS_FROM_STUDY` days from it and
    is not 1 January itself.
    """
    parsed = _parse_date(text)
    if parsed is None or study_date is None:
        return parsed is None
    is_new_year, study_is_new_year = (day.month == day.day == 1 for day in (parsed, study_date))
    is_distant = abs((parsed - study_date).days) > MAX_DAYS_FROM_STUDY
    return is_new_year and is_distant and not study_is_new_year


def _compute_days_since_epoch(timestamps: Cells) -> Cells:
    """Convert DICOM `timestamps` to days since `dates.EPOCH`, in UTC if they have an offset."""
    parts = split_timestamps(timestamps)
    return parse_dates_by_order(parts, "ymd")["ymd"] - parts["utc_offset"].astype(float).fillna(0)


def _fill_utc_offsets(fields: pd.DataFrame) -> Cells:
    """Return `utc_offset`, filled for every row with a time of day if any row has an offset.

    A missing offset is that of the patient's image nearest in time, or else the most common one.
    """
    offsets = fields["utc_offset"]
    has_offset = offsets != ""
    needs_offset = ~has_offset & (fields["time"].str.len() > DATE_LENGTH)
    if not (has_offset.any() and needs_offset.any()):
        return offsets
    rows = fields[["patient"]].assign(days=_compute_days_since_epoch(fields["time"]))
    targets = rows[needs_offset].sort_values("days")
    sources = rows.assign(offset=offsets)[has_offset].sort_values("days")
    nearest = pd.merge_asof(targets, sources, on="days", by="patient", direction="nearest")
    filled_offsets = nearest["offset"].set_axis(targets.index).fillna(offsets[has_offset].mode()[0])
    return offsets.mask(needs_offset, filled_offsets)
