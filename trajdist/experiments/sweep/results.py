"""The ranking of a sweep's trials, and its table and summary."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

from trajdist.experiments.sweep.directory import SweepDirectory, Trial
from trajdist.experiments.sweep.grid import (
    REPLICATE_KEYS,
    format_point,
    format_value,
    serialize_point,
)
from trajdist.experiments.sweep.trials import TrialOutcome
from trajdist.metrics.populations import LOWER_IS_BETTER_METRICS, format_metric

OPTIMISM_NOTE = (
    "The best validation score is optimistic, because the same patients selected the settings and "
    "the step. Report the score on the test split, which the sweep has not read."
)


def compute_sweep_results(
    trials: Sequence[Trial], outcomes: Sequence[TrialOutcome]
) -> dict[str, Any]:
    """Rank the settings of a finished grid, and return the contents of sweep.json.

    A candidate is the group of trials that differ only in `REPLICATE_KEYS`. Candidates are ranked
    by the mean primary metric, then by the mean loss, and then by their order in the grid. One that
    has a diverged trial has no rank.
    """
    metric_names = list(dict.fromkeys(name for outcome in outcomes for name in outcome.metrics))
    trial_entries = [
        {"name": trial.name, "values": trial.values, **outcome.model_dump()}
        for trial, outcome in zip(trials, outcomes, strict=True)
    ]
    groups = defaultdict(list)
    for entry in trial_entries:
        groups[serialize_point(_drop_replicate_keys(entry["values"]))].append(entry)
    candidates = [_summarize_replicates(group, metric_names) for group in groups.values()]
    ranked = [candidate for candidate in candidates if candidate["metrics"]]
    ranked.sort(key=_compute_sort_key)
    for rank, candidate in enumerate(ranked, 1):
        candidate["rank"] = rank
    return {
        "metric": metric_names[0] if metric_names else None,
        "grid": {
            key: list({format_value(t.values[key]): t.values[key] for t in trials}.values())
            for key in trials[0].values
        },
        "best": ranked[0] if ranked else None,
        "note": OPTIMISM_NOTE,
        "candidates": ranked + [candidate for candidate in candidates if not candidate["metrics"]],
        "trials": trial_entries,
    }


def build_trial_table(results: dict[str, Any]) -> pd.DataFrame:
    """Return the table of sweep.csv, which has one row for each trial, in the order of rank."""
    trials = {trial["name"]: trial for trial in results["trials"]}
    metric_names = dict.fromkeys(name for trial in trials.values() for name in trial["metrics"])
    rows = [
        {
            "rank": candidate["rank"],
            "trial": trial["name"],
            **{key: format_value(value) for key, value in trial["values"].items()},
            "status": trial["status"],
            "best_step": trial["best_step"],
            **{f"val_{name}": trial["metrics"].get(name) for name in metric_names},
            "note": OPTIMISM_NOTE if candidate["rank"] == 1 else None,
        }
        for candidate in results["candidates"]
        for trial in map(trials.__getitem__, candidate["trials"])
    ]
    table = pd.DataFrame(rows)
    for column in ("rank", "best_step"):  # pandas would write 1.0 in a column with a blank
        table[column] = [format_value(row[column] or "") for row in rows]
    return table


def format_summary(results: dict[str, Any], directory: SweepDirectory) -> list[str]:
    """Return the lines of the terminal's summary: the trials, the means and the selection."""
    table = build_trial_table(results).drop(columns=["trial", "note"])
    lines = ["", table.to_string(index=False, float_format=format_metric, na_rep=""), ""]
    best, candidates = results["best"], results["candidates"]
    if not best:
        return lines
    trial_count = len(best["trials"])
    if trial_count > 1 and len(candidates) > 1:
        lines += [f"Means over {trial_count} trials each:", _format_means(candidates), ""]
    scores = ", ".join(f"{name} {format_metric(value)}" for name, value in best["metrics"].items())
    subject = f"Best: {format_point(best['values'])}, with" if best["values"] else "The grid has"
    lines.append(f"{subject} {'mean ' * (trial_count > 1)}validation {scores}.")
    if best["metrics"][results["metric"]] is None:
        lines.append(f"{results['metric']} is undefined on these patients, so the loss decided.")
    lines.append(OPTIMISM_NOTE)
    lines.append(f"The table is {_shorten_path(directory.table_path)}, which names each trial.")
    if trial_count == 1:
        lines.append(f"The best run is {_shorten_path(directory.best_link)}")
    else:
        lines.append(
            f"No single seed or fold is best. The {trial_count} runs of an ensemble are "
            f"{_shorten_path(directory.members_directory)}/*"
        )
    return lines


def _drop_replicate_keys(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in REPLICATE_KEYS}


def _summarize_replicates(entries: list[dict[str, Any]], metric_names: list[str]) -> dict[str, Any]:
    """Return the candidate of one group of trials. It has no metrics if one of them diverged.

    A fold on which a metric is undefined is omitted from that metric's mean.
    """
    means = {}
    if all(entry["status"] == "finished" for entry in entries):
        for name in metric_names:
            values = [value for entry in entries if (value := entry["metrics"][name]) is not None]
            means[name] = fmean(values) if values else None
    return {
        "rank": None,
        "values": _drop_replicate_keys(entries[0]["values"]),
        "metrics": means,
        "trials": [entry["name"] for entry in entries],
    }


def _compute_sort_key(candidate: dict[str, Any]) -> list[float]:
    """Return a key that sorts better candidates first, and an undefined metric last."""
    return [
        float("inf") if value is None else value if name in LOWER_IS_BETTER_METRICS else -value
        for name, value in candidate["metrics"].items()
    ]


def _format_means(candidates: list[dict[str, Any]]) -> str:
    """Format the table of the ranked candidates' mean metrics."""
    rows = [
        {
            "rank": candidate["rank"],
            **{key: format_value(value) for key, value in candidate["values"].items()},
            **{f"val_{name}": format_metric(mean) for name, mean in candidate["metrics"].items()},
        }
        for candidate in candidates
        if candidate["rank"]
    ]
    return pd.DataFrame(rows).to_string(index=False)


def _shorten_path(path: Path) -> Path:
    """Return `path` relative to the working directory, if it is inside it."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
