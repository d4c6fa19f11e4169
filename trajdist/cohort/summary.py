"""Summarize the contents of a cohort, for `inspect` and for the end of `pack`."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trajdist.cohort.format import NO_FOLD, UNDATED_VISIT
from trajdist.cohort.index import CohortIndex, IntArray
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import is_labelled
from trajdist.imaging.preprocessing import Preprocessing

LABEL_SCOPE_DESCRIPTIONS = {"outcome": "the outcome of its series", "visit": "its own visit"}
QUANTILES = {"min": 0, "25%": 0.25, "median": 0.5, "75%": 0.75, "95%": 0.95, "max": 1}
ASSOCIATION_NOTE = "No event times were given, so results show association, and not prognosis."
ALL_TEST_NOTE = (
    "Every patient is in the test split. Score a run on them with "
    "`trajdist evaluate RUN --data COHORT`."
)


def summarize_cohort(cohort_index: CohortIndex) -> dict[str, Any]:
    """Return a cohort's schema, counts and quantiles, which `inspect --json` prints."""
    patient_indices = np.arange(len(cohort_index.split_indices))
    row_indices = np.arange(len(cohort_index.patient_indices))
    target, fold_indices = cohort_index.target, cohort_index.fold_indices
    is_continuous = target.task in ("regression", "survival")
    label_values = cohort_index.labels[:, -1]
    known_values = label_values[~np.isnan(label_values)]
    has_several_visits = _count_pre_event_visits(cohort_index, row_indices) > 1
    trajectory_lengths = _compute_trajectory_lengths(cohort_index, row_indices)
    visit_counts = _count_visits_per_series(cohort_index, row_indices)
    summary = {
        **_compute_counts(cohort_index, patient_indices),
        **cohort_index.schema.model_dump(
            mode="json", exclude={"content", "shards", "tables", "reading"}
        ),
        "label_name": cohort_index.label_name,
        "positive_class": target.positive_class if cohort_index.has_label.any() else None,
        "classes_missing_from_train": _find_classes_missing_from_train(cohort_index),
        "series_cut_to_one_visit": int((has_several_visits & (trajectory_lengths == 1)).sum()),
        "has_event_times": cohort_index.time_to_event is not None,
        "visits_per_series": _compute_quantiles(visit_counts),
        "images_per_visit": _compute_quantiles(_count_images_per_visit(cohort_index)),
        "values": _compute_quantiles(known_values) if is_continuous else {},
        "gaps": _compute_quantiles(cohort_index.compute_visit_gaps(row_indices)),
        "patients_per_fold": np.bincount(fold_indices[fold_indices != NO_FOLD]).tolist(),
        "splits": {
            split: _compute_counts(cohort_index, cohort_index.get_split_patients(split))
            for split in cohort_index.list_splits()
        },
    }
    if isinstance(cohort_index, Cohort):
        shards = cohort_index.header.shards
        summary |= {"shards": len(shards), "bytes": sum(shard.size for shard in shards)}
    return summary


def format_cohort_summary(summary: dict[str, Any]) -> str:
    """Format the result of `summarize_cohort` as a count table, a quantile table and notes."""
    gaps_heading = "days between visits" if summary["times_are_days"] else "time between visits"
    values_heading = "label" if summary["task"] == "regression" else "time to the end"
    image_counts = summary["images_per_visit"]
    quantiles_by_heading = {
        "visits per series": summary["visits_per_series"],
        "images per visit": image_counts if image_counts.get("max", 0) > 1 else {},
        gaps_heading: summary["gaps"],
        values_heading: summary["values"],
    }
    quantile_table = pd.DataFrame.from_dict(
        {heading: quantiles for heading, quantiles in quantiles_by_heading.items() if quantiles},
        orient="index",
    )
    counts_by_split = {**summary["splits"], "all": summary}
    count_table = pd.DataFrame(
        {split: _build_count_column(counts, summary) for split, counts in counts_by_split.items()}
    )
    tables = [count_table.to_string(), quantile_table.to_string(float_format=_format_quantile)]
    return "\n\n".join([*tables, "\n".join(_format_notes(summary))])


def _format_quantile(value: float) -> str:
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _build_count_column(split_counts: dict[str, Any], summary: dict[str, Any]) -> dict[str, int]:
    """Return one split's column of the count table, keyed by row heading."""
    column = {
        name: split_counts[name]
        for name in ("patients", "series", "trajectories", "visits", "images")
    }
    if summary["task"] == "early_warning":
        column["rows"] = split_counts["rows"]
    label_prefix = {"multilabel": "with", "early_warning": "with"}.get(summary["task"], "labelled")
    column |= {
        f"  {label_prefix} {label}": count for label, count in split_counts["labels"].items()
    }
    column["  unlabelled"] = split_counts["unlabelled"]
    if summary["undated"]:
        column["  undated (snapshots only)"] = split_counts["undated"]
    if summary["has_event_times"]:
        column["  not before the event (not scored)"] = split_counts["after_event"]
    return column


def _format_notes(summary: dict[str, Any]) -> list[str]:
    """Return the sentences that describe the task, labels, folds and images of `summary`."""
    classes, label_scope = summary["classes"], summary["label_scope"]
    task_description = {
        "binary": f"binary, and the positive class is {summary['positive_class']!r}",
        "multiclass": f"multiclass, with {len(classes)} classes",
        "multilabel": f"multilabel, with {len(classes)} findings",
        "ordinal": f"ordinal, with the grades {' < '.join(classes)}",
        "regression": "regression",
        "survival": "survival: the time from each image to the event",
        "early_warning": f"early warning of {', '.join(classes)}",
    }[summary["task"]]
    scope_description = LABEL_SCOPE_DESCRIPTIONS[label_scope]
    sentences = [f"The task is {task_description}. A row's label describes {scope_description}."]
    if summary["label_name"]:
        sentences.insert(0, f"The label is {summary['label_name']!r}.")
    if truncated_count := summary["series_cut_to_one_visit"]:
        sentences.append(
            f"{truncated_count} series are not counted as trajectories, because a trajectory ends "
            "at its last labelled visit, and only their first visit is labelled."
        )
    if missing_classes := summary["classes_missing_from_train"]:
        sentences.append(f"No training patient has {missing_classes}, which cannot be learned.")
    if summary["inputs"]:
        sentences.append(f"The tabular inputs are {', '.join(summary['inputs'])}.")
    if summary["unlabelled"] == summary["rows"]:
        sentences = ["No image has a label."]
    elif label_scope == "outcome" and not summary["has_event_times"]:
        sentences.append(ASSOCIATION_NOTE)
    if (row_flow := summary.get("row_flow")) and row_flow["changes"]:
        sentences.append(f"The source has {row_flow['source_row_count']} rows:")
        sentences += [f"  {change:+d} {cause}" for cause, change in row_flow["changes"].items()]
    if summary["patients_per_fold"]:
        sentences.append(f"Patients in each fold of train and val: {summary['patients_per_fold']}.")
    else:
        sentences.append(ALL_TEST_NOTE)
    if summary.get("channels"):
        colour_mode = "grey" if summary["channels"] == 1 else "colour"
        description = f"Images are {summary['size']} px and {colour_mode}."
        if summary["feature_width"]:
            description = f"An image is a vector of {summary['feature_width']} features."
        sentences += Preprocessing(**summary["preprocessing"]).describe_steps()
        sentences.append(
            f"{description} Shards: {summary['shards']}, with {summary['bytes'] / 1e6:.1f} MB."
        )
    if summary.get("depends_on_mapping"):
        sentences.append(
            f"Images of more than 8 bits use --depth-mapping {summary['depth_mapping']}."
        )
    return sentences


def _compute_counts(cohort_index: CohortIndex, patient_indices: IntArray) -> dict[str, Any]:
    """Count the series, visits, images and labels of the given patients."""
    row_indices = cohort_index.get_patient_rows(patient_indices)
    visit_counts = _count_visits_per_series(cohort_index, row_indices)
    labels = cohort_index.labels[row_indices]
    class_counts = cohort_index.target.compute_class_mask(labels).sum(axis=0)
    return {
        "patients": len(patient_indices),
        "series": len(visit_counts),
        "trajectories": int((_compute_trajectory_lengths(cohort_index, row_indices) > 1).sum()),
        "visits": int(visit_counts.sum()),
        "images": int(cohort_index.has_image(row_indices).sum()),
        "rows": len(row_indices),
        "labels": dict(zip(cohort_index.target.classes, class_counts.tolist(), strict=True)),
        "unlabelled": int((~is_labelled(labels)).sum()),
        "undated": int((cohort_index.visit_indices[row_indices] == UNDATED_VISIT).sum()),
        "after_event": int((~cohort_index.is_before_event(row_indices)).sum()),
    }


def _find_classes_missing_from_train(cohort_index: CohortIndex) -> list[str]:
    """Return the classes or findings that are in the cohort, but label no training image."""
    train_rows = cohort_index.get_patient_rows(cohort_index.get_split_patients("train"))
    is_present = cohort_index.target.compute_class_mask(cohort_index.labels).any(axis=0)
    is_missing = is_present & (cohort_index.count_labels(train_rows) == 0) & (len(train_rows) > 0)
    return [cohort_index.target.classes[class_index] for class_index in np.flatnonzero(is_missing)]


def _compute_trajectory_lengths(cohort_index: CohortIndex, row_indices: IntArray) -> IntArray:
    """Return the number of visits in each series' trajectory.

    A trajectory ends before the event and, if labels describe visits, at the last labelled visit.
    """
    if cohort_index.target.task == "early_warning":
        return _count_visits_per_series(cohort_index, row_indices)
    visit_counts = _count_pre_event_visits(cohort_index, row_indices)
    if cohort_index.schema.label_scope != "visit":
        return visit_counts
    series_starts = np.flatnonzero(np.diff(cohort_index.series_indices[row_indices], prepend=-1))
    labelled_visits = np.where(
        is_labelled(cohort_index.get_snapshot_labels(row_indices)),
        cohort_index.visit_indices[row_indices],
        UNDATED_VISIT,
    )
    last_labelled_visits = np.maximum.reduceat(labelled_visits, series_starts)
    return np.where(last_labelled_visits == UNDATED_VISIT, visit_counts, last_labelled_visits + 1)


def _count_pre_event_visits(cohort_index: CohortIndex, row_indices: IntArray) -> IntArray:
    """Return the number of dated visits before the event in each series."""
    series_starts = np.flatnonzero(np.diff(cohort_index.series_indices[row_indices], prepend=-1))
    visit_indices = np.where(
        cohort_index.is_before_event(row_indices),
        cohort_index.visit_indices[row_indices],
        UNDATED_VISIT,
    )
    return np.maximum.reduceat(visit_indices, series_starts) + 1


def _count_visits_per_series(cohort_index: CohortIndex, row_indices: IntArray) -> IntArray:
    """Return the number of dated visits in each series, including post-event visits."""
    series_starts = np.flatnonzero(np.diff(cohort_index.series_indices[row_indices], prepend=-1))
    return np.maximum.reduceat(cohort_index.visit_indices[row_indices], series_starts) + 1


def _count_images_per_visit(cohort_index: CohortIndex) -> IntArray:
    """Return the number of images in each visit. A series' undated images count as one visit."""
    is_new_series = np.diff(cohort_index.series_indices, prepend=-1) != 0
    is_new_visit = is_new_series | (np.diff(cohort_index.visit_indices, prepend=0) != 0)
    has_image = cohort_index.channel_counts > 0
    return np.add.reduceat(has_image, np.flatnonzero(is_new_visit), dtype=np.int64)


def _compute_quantiles(values: NDArray[Any]) -> dict[str, float]:
    """Return the `QUANTILES` of `values` by name, or an empty dict if there are no values."""
    if len(values) == 0:
        return {}
    quantiles = np.quantile(values, list(QUANTILES.values()), method="nearest").astype(float)
    return dict(zip(QUANTILES, quantiles.tolist(), strict=True))
