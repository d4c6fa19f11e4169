"""The models and the data of an evaluation, opened and checked before anything is scored."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from trajdist.artifacts.overlap import DECLARED_DIFFERENT, NOT_CHECKED
from trajdist.artifacts.provenance import find_cohort
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import ModelInfo
from trajdist.cohort.index import IntArray
from trajdist.cohort.reader import Cohort
from trajdist.config.schema import Config
from trajdist.distributed import collectives
from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.evaluation.preflight import (
    OverlapStatus,
    apply_run_settings,
    open_evaluation_cohort,
)
from trajdist.inference.ensemble import check_ensemble_members
from trajdist.metrics.baseline import select_baseline_columns
from trajdist.registry import OBJECTIVES
from trajdist.utils.files import compute_sha256


@dataclass(frozen=True)
class EvaluationOptions:
    """What to score.

    Attributes:
        split: "train", "val", "test" or "all".
        cohort_location: The cohort to score. The default is the first run's training cohort.
        weights_name: "best", "last", or None for each run's default weights.
        training_cohort_locations: The new locations of training cohorts that have moved.
        is_external: Whether the user declares the cohort to be external to the model's development.
        baseline_columns: The kept columns of the baseline. The default is all of them.
    """

    split: str = "test"
    cohort_location: str | None = None
    weights_name: str | None = None
    training_cohort_locations: Sequence[str] = ()
    is_external: bool = False
    baseline_columns: Sequence[str] = ()


@dataclass(frozen=True)
class EvaluatedRun:
    """One run's model, and the scored cohort with that run's data settings applied."""

    run_directory: RunDirectory
    config: Config
    weights_path: Path
    model_info: ModelInfo
    cohort: Cohort
    overlap_status: OverlapStatus

    @property
    def name(self) -> str:
        """The name of the run's directory."""
        return self.run_directory.path.resolve().name

    @property
    def is_training_cohort(self) -> bool:
        """Whether `cohort` is the run's main training cohort."""
        return self.cohort.fingerprint == self.model_info.cohorts[0]

    @property
    def uses_linear_probe(self) -> bool:
        """Whether the model is scored by a probe that is fitted to the train split of `cohort`."""
        return bool(OBJECTIVES[self.model_info.spec.objective].uses_linear_probe)

    @cached_property
    def weights_digest(self) -> str:
        """The SHA-256 digest of the weights file."""
        return compute_sha256(self.weights_path)

    def is_optimistic(self, split: str) -> bool:
        """Return whether `split` trained, selected or calibrated the model."""
        is_probe_split = self.uses_linear_probe and split == "train"
        return is_probe_split or (self.is_training_cohort and split != "test")

    def compute_scoring_digest(self, split: str) -> str:
        """Return a hash of everything that determines the run's outputs on `split`."""
        data_settings = self.config.data.model_dump(mode="json", exclude={"path", "feature_cache"})
        is_calibrated = self.model_info.calibration is not None
        fields = [self.weights_digest, self.cohort.fingerprint, split, is_calibrated, data_settings]
        return compute_sha256(json.dumps(fields).encode())

    def open_training_cohort(self, search_locations: Sequence[str]) -> Cohort | None:
        """Return the main training cohort as the run used it, or None if it is not found."""
        if self.is_training_cohort:
            return self.cohort
        locations = [*search_locations, self.config.data.path]
        if cohort := find_cohort(self.model_info.cohorts[0], locations):
            apply_run_settings(cohort, self.config, is_training_cohort=True)
        return cohort


@dataclass(frozen=True)
class EvaluationSetup:
    """One run, or the members of an ensemble, and the patients that all of them are scored on."""

    members: list[EvaluatedRun]
    options: EvaluationOptions

    @property
    def first(self) -> EvaluatedRun:
        """The first member, whose validation settings and training cohort stand for all."""
        return self.members[0]

    @property
    def cohort(self) -> Cohort:
        """The scored cohort."""
        return self.first.cohort

    @property
    def is_ensemble(self) -> bool:
        """Whether there are several members."""
        return len(self.members) > 1

    @property
    def is_training_cohort(self) -> bool:
        """Whether `cohort` is the main training cohort of every member."""
        return all(member.is_training_cohort for member in self.members)

    @property
    def is_prognosis(self) -> bool:
        """Whether each scored visit precedes what its label describes."""
        has_event_times = self.cohort.time_to_event is not None
        is_early_warning = self.first.model_info.spec.is_early_warning
        return is_early_warning or has_event_times or bool(self.cohort.horizon)

    @property
    def overlap_status(self) -> OverlapStatus:
        """The least conclusive outcome of each overlap check among the members."""
        return merge_overlap_statuses([member.overlap_status for member in self.members])

    @cached_property
    def training_cohort(self) -> Cohort | None:
        """The first member's training cohort, or None if it is not found."""
        return self.first.open_training_cohort(self.options.training_cohort_locations)

    @property
    def baseline_training_cohort(self) -> Cohort | None:
        """The cohort whose train split gave the model its labels, and so fits the baseline."""
        return self.cohort if self.first.uses_linear_probe else self.training_cohort

    @cached_property
    def baseline_columns(self) -> list[str]:
        """The kept columns that the baseline reads."""
        requested_columns = self.options.baseline_columns
        return select_baseline_columns(
            self.baseline_training_cohort, self.cohort, requested_columns
        )


def open_evaluation(
    run_directories: Sequence[RunDirectory], options: EvaluationOptions
) -> EvaluationSetup:
    """Open one run, or several as an ensemble, and check that it may be scored. All ranks call it.

    Raises:
        TrajdistError: If an option is invalid, the members cannot be averaged, or the patients are
            unsuitable for a member.
    """
    if len(run_directories) > 1:
        name = options.weights_name
        check_ensemble_members([run.resolve_weights_path(name) for run in run_directories])
    setup = EvaluationSetup(open_runs(run_directories, options), options)
    raise_if_errors("cannot evaluate these runs as an ensemble", _find_sample_conflicts(setup))
    fingerprints = {value for member in setup.members for value in member.model_info.cohorts}
    if options.is_external and setup.cohort.fingerprint in fingerprints:
        raise TrajdistError(
            f"--external requires a cohort that took no part in development, but the model was "
            f"trained on {setup.cohort.location}. Give another cohort with --data."
        )
    if options.is_external and setup.first.uses_linear_probe:
        raise TrajdistError(
            "--external requires a model that is not fitted to the scored cohort, but the linear "
            f"probe of a pretraining run is fitted to the train split of {setup.cohort.location}. "
            "Omit --external."
        )
    if options.baseline_columns:
        collectives.run_on_main_and_broadcast(lambda: setup.baseline_columns)
    return setup


def open_runs(
    run_directories: Sequence[RunDirectory], options: EvaluationOptions
) -> list[EvaluatedRun]:
    """Open each run with the same cohort, after `open_evaluation_cohort` has checked it."""
    runs: list[EvaluatedRun] = []
    for run_directory in run_directories:
        config = run_directory.read_config()
        weights_path = collectives.run_on_main_and_broadcast(
            partial(run_directory.resolve_weights_path, options.weights_name)
        )
        try:
            model_info, cohort, overlap_status = open_evaluation_cohort(
                run_directory,
                weights_path,
                options.split,
                runs[0].cohort.location if runs else options.cohort_location,
                options.training_cohort_locations,
                allows_unrelated_cohorts=len(run_directories) > 1,
            )
        except TrajdistError as error:
            if len(run_directories) == 1:
                raise
            raise TrajdistError(f"{run_directory.path}: {error}") from None
        runs.append(
            EvaluatedRun(run_directory, config, weights_path, model_info, cohort, overlap_status)
        )
    return runs


def merge_overlap_statuses(statuses: Sequence[OverlapStatus]) -> OverlapStatus:
    """Return the least conclusive outcome of each check, and all missing cohorts."""

    def select_outcome(outcomes: Sequence[str | None]) -> str | None:
        inconclusive = (value for value in (NOT_CHECKED, DECLARED_DIFFERENT) if value in outcomes)
        return next(inconclusive, outcomes[0])

    return OverlapStatus(
        select_outcome([status.patient_overlap for status in statuses]),
        select_outcome([status.image_copies for status in statuses]),
        sorted({location for status in statuses for location in status.missing_cohorts}),
    )


def _find_sample_conflicts(setup: EvaluationSetup) -> Iterator[str]:
    """Yield a message for each member that would be scored on other samples than the first."""
    split, first = setup.options.split, setup.first
    patients = setup.cohort.get_split_patients(split)
    for member in setup.members[1:]:
        path, first_path = member.run_directory.path, first.run_directory.path
        trained_count = len(np.intersect1d(patients, member.cohort.get_split_patients("train")))
        if member.is_training_cohort and split != "train" and trained_count:
            yield (
                f"{path} was trained on {trained_count} of the {len(patients)} patients in the "
                f"{split} split of {first_path}. Score patients that every member held out, such "
                "as the test split."
            )
        elif not np.array_equal(_get_scored_rows(member, split), _get_scored_rows(first, split)):
            yield (
                f"{path} and {first_path} have different samples in the {split} split, because "
                "their data.fold, data.patients, data.min_visits or data.first_visits differ"
            )


def _get_scored_rows(run: EvaluatedRun, split: str) -> IntArray:
    return run.cohort.get_used_rows(run.cohort.get_split_patients(split))
