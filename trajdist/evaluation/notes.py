"""The sentences that introduce an evaluation: what was scored, and the caveats of the results."""

from collections.abc import Iterator
from typing import Any

from trajdist.artifacts.overlap import get_overlap_notes
from trajdist.cohort.compatibility import describe_unchecked_label
from trajdist.cohort.summary import ASSOCIATION_NOTE
from trajdist.cohort.target import TargetSpec, describe_horizon, describe_prediction
from trajdist.evaluation.setup import EvaluationSetup
from trajdist.metrics.summary import (
    describe_cohorts,
    describe_counts,
    get_sample_name,
    join_names,
)

PROGNOSIS_NOTE = "Only images from before the event are scored, so results show prognosis."
TASK_DESCRIPTIONS = {
    "binary": "the probability of one of two classes",
    "multiclass": "the probability of each of {count} classes",
    "multilabel": "the probability of each of {count} findings",
    "ordinal": "the probability of each of {count} grades",
    "regression": "a value",
    "survival": "the risk of an event over time",
    "early_warning": "the risk of each event within a horizon",
}
INPUT_DESCRIPTIONS = {"images": "one image", "visits": "one visit", "histories": "a whole history"}


def build_introduction(
    setup: EvaluationSetup, target: TargetSpec, results: dict[str, Any]
) -> list[str]:
    """Return paragraphs on what is predicted, by which runs on which cohorts, and for whom."""
    spec, main_name = setup.first.model_info.spec, next(iter(results["counts"]))
    sample_name = get_sample_name(spec, main_name)
    source = "the history up to each visit" if spec.is_early_warning else None
    prediction = TASK_DESCRIPTIONS[target.task].format(count=len(target.classes))
    runs = join_names(
        [f"{run['run']!r} ({run['weights']}, step {run['step']})" for run in results["members"]]
    )
    model = f"The model of the run {runs}"
    if setup.is_ensemble:
        model = f"The ensemble that averages the runs {runs}"
    sentences = [
        f"{model} predicts {prediction}, from {source or INPUT_DESCRIPTIONS[sample_name]}.",
        *describe_prediction(results["label_name"], results["positive_class"]),
        describe_cohorts(results),
    ]
    counts = results["counts"][main_name]
    return [
        " ".join(sentences),
        f"Of {results['patients']:,} scored patients, "
        + describe_counts(counts, target, results["label_name"], sample_name),
    ]


def build_notes(setup: EvaluationSetup, results: dict[str, Any]) -> list[str]:
    """Return the caveats of `results`. They name no path, so that a report can be shared."""
    cohort, split, first = setup.cohort, setup.options.split, setup.first
    notes = get_overlap_notes(results)
    if not (setup.is_training_cohort or first.uses_linear_probe):
        notes += describe_unchecked_label(cohort, first.model_info.spec.predicted_name)
        allows_all = not any(member.is_training_cohort for member in setup.members)
        if allows_all and split != "all" and len(cohort.list_splits()) > 1:
            notes.append("The cohort's other splits are not scored. --split all scores them too.")
    if first.uses_linear_probe:
        notes.append("The linear probe is fitted to the train split of the scored cohort.")
    if results["flatters"]:
        usage = "trained" if split == "train" else "selected or calibrated"
        notes.append(f"The model was {usage} on this split, so these metrics are optimistic.")
    if not first.model_info.spec.is_early_warning:
        if cohort.horizon:
            notes += describe_horizon(cohort.horizon, cohort.schema.times_are_days)
        elif setup.is_prognosis:
            notes.append(PROGNOSIS_NOTE)
        elif cohort.label_scope == "outcome":
            notes.append(ASSOCIATION_NOTE)
    return [*notes, *_describe_missing_thresholds(setup, results)]


def describe_missing_cohorts(locations: list[str]) -> list[str]:
    """Return a sentence for each training cohort that was not found."""
    return [
        f"The training cohort {location} was not found. If it has moved, give its new location "
        "with --training-data COHORT."
        for location in locations
    ]


def _describe_missing_thresholds(setup: EvaluationSetup, results: dict[str, Any]) -> Iterator[str]:
    """Yield the reason why some classes or findings have no threshold from validation."""
    names = [repr(name) for name in results["decisions"] if name not in results["operating_points"]]
    listed_names = ", ".join(names)
    if not names or results["population"] == "trajectory" or setup.first.uses_linear_probe:
        return
    if not all(member["calibrated"] for member in results["members"]):
        yield (
            f"{'A member' if setup.is_ensemble else 'The model'} is scored without calibration, so "
            "there is no threshold: its file stores none, or it was fitted to these patients."
        )
    elif setup.is_ensemble and setup.training_cohort is None:
        yield "The ensemble has no threshold, because its validation split was not found."
    elif setup.is_ensemble:
        yield (
            f"The ensemble has no threshold for {listed_names}, because its members share too "
            "few held-out validation patients to select one."
        )
    else:
        yield f"The validation split has too few patients to set a threshold for {listed_names}."
