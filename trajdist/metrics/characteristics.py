"""The counts that describe evaluated patients: events, characteristics, and the flow of rows."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import pandas as pd

from trajdist.cohort.index import IntArray
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import Labels, TargetSpec, get_time_unit, is_labelled
from trajdist.metrics.kept_columns import (
    BLANK_GROUP,
    assign_subgroups,
    match_column_names,
    parse_numeric_column,
)
from trajdist.metrics.populations import Population
from trajdist.tasks.disclosure import MIN_PATIENTS_PER_VALUE
from trajdist.tasks.weighted_metrics import NumericArray

WITHHELD_VALUE = "withheld"


class PatientGroup(NamedTuple):
    """Some patients of a cohort, such as a split."""

    cohort: Cohort
    patients: IntArray


class FlowStage(TypedDict):
    """One stage of the participant flow. `changes` lead to it from the previous stage."""

    name: str
    count: int
    patients: NotRequired[int]
    changes: dict[str, int]


def count_events(target: TargetSpec, labels: Labels, patient_ids: IntArray) -> dict[str, Any]:
    """Count the labelled `patients` and `samples`, in total and for each of the `events`.

    The events are the positive class of a binary or survival task, and otherwise every class.
    """

    def count_rows(mask: NumericArray) -> dict[str, int]:
        return {"patients": len(np.unique(patient_ids[mask])), "samples": int(mask.sum())}

    class_masks = list(zip(target.classes, target.compute_class_mask(labels).T, strict=True))
    event_masks = class_masks[1:] if target.task in ("binary", "survival") else class_masks
    events = {name: count_rows(mask) for name, mask in event_masks}
    return {**count_rows(is_labelled(labels)), "events": events}


def format_class_name(target: TargetSpec, label_name: str | None, class_name: str) -> str:
    """Return the name of a class in reports. A class such as "1" needs the label's name too."""
    if target.is_multilabel or not target.is_categorical:
        return class_name
    return f"{label_name or 'label'} = {class_name}"


def compute_participant_flow(
    cohort: Cohort, split: str, population: Population, sample_name: str
) -> list[FlowStage]:
    """Return the stages from the manifest's rows to the labelled samples of `population`.

    Args:
        cohort: The scored cohort. If it does not record its manifest, the flow starts with it.
        split: The scored split, or "all".
        population: The scored images, visits or histories.
        sample_name: The plural noun for those, such as "images".
    """
    stages: list[FlowStage] = []

    def add_stage(name: str, rows: IntArray, changes: dict[str, int], other_reason: str) -> None:
        """Append a stage. `other_reason` explains the change that `changes` do not."""
        previous_count = stages[-1]["count"] if stages else len(rows)
        changes = changes | {other_reason: len(rows) - previous_count - sum(changes.values())}
        changes = {reason: change for reason, change in changes.items() if change}
        patient_count = len(np.unique(cohort.patient_indices[rows]))
        stages.append(
            FlowStage(name=name, count=len(rows), patients=patient_count, changes=changes)
        )

    if row_flow := cohort.header.row_flow:
        stages.append(FlowStage(name="manifest rows", count=row_flow.source_row_count, changes={}))
    row_name = get_row_name(cohort)
    all_rows = np.arange(len(cohort.patient_indices))
    add_stage(f"{row_name} in the cohort", all_rows, row_flow.changes if row_flow else {}, "other")
    row_counts = {name: int(cohort.get_split_row_mask(name).sum()) for name in cohort.list_splits()}
    changes = {
        f"in the {name} split": -count
        for name, count in row_counts.items()
        if split not in (name, "all")
    }
    changes["excluded by data.min_visits or data.patients"] = sum(row_counts.values()) - len(
        all_rows
    )
    used_rows = cohort.get_used_rows(cohort.get_split_patients(split))
    add_stage(f"{row_name} scored", used_rows, changes, "excluded by data.first_visits")
    if len(population.rows) != len(used_rows):
        reason = f"merged into {sample_name}, or part of none"
        if sample_name != "histories":
            reason = f"merged into {sample_name}"
        add_stage(f"{sample_name} scored", population.rows, {}, reason)
    is_excluded = ~is_labelled(population.labels)
    post_event_count = int((is_excluded & ~cohort.is_before_event(population.rows)).sum())
    changes = {"at or after the event": -post_event_count}
    add_stage(f"{sample_name} analysed", population.rows[~is_excluded], changes, "without a label")
    return stages


def get_row_name(cohort: Cohort) -> str:
    """Return the plural noun for the rows of `cohort`."""
    if cohort.target.is_early_warning:
        return "rows"
    if cohort.header.feature_width:
        return "feature vectors"
    return "images" if cohort.slice_positions is None else "slices"


def compute_characteristics(
    groups: dict[str, PatientGroup], target: TargetSpec, label_name: str | None
) -> dict[str, dict[str, str]]:
    """Describe each group's size, follow-up, labels and kept columns.

    Kept columns are read from each patient's first row. A mean of fewer than
    `MIN_PATIENTS_PER_VALUE` patients is withheld, and so is such a count of a kept value.

    Returns:
        The formatted values, by characteristic and then by group.
    """
    characteristics: dict[str, dict[str, str]] = {}
    for group_name, group in groups.items():
        for title, value in _describe_group(group, target, label_name):
            characteristics.setdefault(title, {})[group_name] = value
    return characteristics | dict(_describe_kept_columns(groups))


def _describe_group(
    group: PatientGroup, target: TargetSpec, label_name: str | None
) -> Iterator[tuple[str, str]]:
    """Yield the title and the value of each characteristic that the cohort's index gives."""
    cohort, patients = group
    rows = cohort.get_used_rows(patients)
    labels, patient_ids = cohort.get_snapshot_labels(rows), cohort.patient_indices[rows]
    if not is_labelled(labels).any():  # an unlabelled cohort has no classes
        labels = np.full((len(rows), target.label_width), np.nan, np.float32)
    counts, row_name = count_events(target, labels, patient_ids), get_row_name(cohort)
    yield "Patients", f"{len(patients):,}"
    yield "Patients with a label", _format_count(counts["patients"], len(patients))
    yield (
        "Patients with a history",
        _format_count(int(cohort.has_trajectory[patients].sum()), len(patients)),
    )
    yield row_name.capitalize(), f"{len(rows):,}"
    yield f"{row_name.capitalize()} with a label", _format_count(counts["samples"], len(rows))
    times = pd.Series(cohort.times[rows]).groupby(patient_ids)
    time_unit = get_time_unit(cohort.schema.times_are_days)
    yield "Visits per patient, mean (SD)", _format_mean(times.nunique().clip(lower=1))
    yield f"First to last visit in {time_unit}, mean (SD)", _format_mean(times.max() - times.min())
    for name, event_counts in counts["events"].items():
        event = "the event" if target.is_survival else format_class_name(target, label_name, name)
        title = f"Labelled patients with {event}"
        yield title, _format_count(event_counts["patients"], counts["patients"])
    if not target.is_categorical:
        first_labels = pd.Series(labels[:, -1]).groupby(patient_ids).first()
        title = f"Follow-up in {time_unit}" if target.is_survival else label_name or "Label"
        yield f"{title}, mean (SD)", _format_mean(first_labels)


def _describe_kept_columns(groups: dict[str, PatientGroup]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the title and the values by group of each kept column's statistics."""
    cells_by_column: dict[str, dict[str, pd.Series[str]]] = {}
    for group_name, (cohort, patients) in groups.items():
        table = cohort.read_kept_columns(cohort.patient_row_offsets[patients])
        titles = match_column_names(table.columns, cells_by_column)
        for name in table.columns:
            cells_by_column.setdefault(titles.get(name, name), {})[group_name] = table[name]
    for title, cells_by_group in cells_by_column.items():
        # Pooling the groups gives all of them the same categories.
        cells = pd.concat(cells_by_group.values(), ignore_index=True)
        group_names = np.repeat(list(cells_by_group), list(map(len, cells_by_group.values())))
        if (numbers := parse_numeric_column(cells)) is not None:
            means = {str(name): _format_mean(part) for name, part in numbers.groupby(group_names)}
            yield f"{title}, mean (SD)", means
            masks = {BLANK_GROUP: numbers.isna()}
        else:
            categories = assign_subgroups(cells, np.arange(len(cells)))
            masks = {name: categories == name for name in sorted(categories.unique())}
        counts = pd.DataFrame(masks).groupby(group_names).sum()
        totals = Counter(group_names)
        texts = {
            str(name): _format_category_counts(row.to_dict(), totals[name])
            for name, row in counts.iterrows()
        }
        for category in masks:
            is_renamed = category == BLANK_GROUP and "missing" not in masks
            values = {name: group_texts[category] for name, group_texts in texts.items()}
            yield f"{title}: {'missing' if is_renamed else category}", values


def _format_category_counts(counts: dict[Any, int], total: int) -> dict[str, str]:
    """Format the patient `counts` of a column's categories, without revealing a small count.

    If the counts sum to `total`, a small one would follow from the others by subtraction. The first
    count that is not small is then given as the range that the possible small ones imply. Choosing
    the largest instead would let the second largest narrow that range.
    """
    small_names = [name for name, count in counts.items() if 0 < count < MIN_PATIENTS_PER_VALUE]
    small_total = sum(counts[name] for name in small_names)
    if total < MIN_PATIENTS_PER_VALUE or small_total == total:
        return dict.fromkeys(counts, WITHHELD_VALUE)
    texts = {name: _format_count(count, total) for name, count in counts.items()}
    texts |= dict.fromkeys(small_names, f"under {MIN_PATIENTS_PER_VALUE}")
    if small_names and sum(counts.values()) == total:
        range_name = next(name for name in counts if counts[name] >= MIN_PATIENTS_PER_VALUE)
        upper = counts[range_name] + small_total - len(small_names)
        lower = upper - (MIN_PATIENTS_PER_VALUE - 2) * len(small_names)
        texts[range_name] = f"{lower:,}–{upper:,} ({lower / total:.1%}–{upper / total:.1%})"
        if lower < MIN_PATIENTS_PER_VALUE:  # knowing that it is not small would narrow the range
            texts |= dict.fromkeys([range_name, *small_names], WITHHELD_VALUE)
    return texts


def _format_count(count: int, total: int) -> str:
    return f"{count:,} ({count / total:.1%})" if total else "0"


def _format_mean(values: "pd.Series[Any]") -> str:
    """Format the mean and the standard deviation of one value for each patient, ignoring NaN."""
    if values.count() < MIN_PATIENTS_PER_VALUE:
        return WITHHELD_VALUE if values.count() else "unknown"
    return f"{values.mean():.4g} ({values.std():.3g})"
