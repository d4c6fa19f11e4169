"""The cohorts of a run, and the number of patients that each contributes to a step."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from trajdist.cohort.class_matching import align_class_order
from trajdist.cohort.compatibility import (
    find_depth_conflicts,
    find_label_conflicts,
    find_target_conflicts,
    get_depth_usage,
    select_depth_usage,
)
from trajdist.cohort.index import IntArray
from trajdist.cohort.reader import Cohort
from trajdist.config.schema import Config
from trajdist.data.bags import find_visit_conflicts
from trajdist.data.rng import RandomStream
from trajdist.data.sampler import LabelStratifiedSampler, PatientSampler
from trajdist.data.selection import select_labelled_training_patients, shuffle_patients
from trajdist.data.windows import RowUsage, select_scoring_rows
from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.imaging.preprocessing import find_preprocessing_conflicts
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

PATIENTS_PER_SCAN = 1024
STOPPING_FRACTION = 0.2  # of the labelled training patients, in a study with early stopping


class DataRequirements(NamedTuple):
    """What an objective needs from its cohorts.

    Attributes:
        usage: The rows that it reads. With "both", each cohort's `use` may restrict them.
        needs_labels: Whether it trains on labels.
        supports_visit_pooling: Whether it accepts the batches of `snapshot.unit=visit`, which have
            one label per visit.
        needs_pixels: Whether it cannot train on a cohort of precomputed features.
    """

    usage: RowUsage
    needs_labels: bool = True
    supports_visit_pooling: bool = False
    needs_pixels: bool = False

    @property
    def is_early_warning(self) -> bool:
        """Whether the objective has a target at every visit."""
        return self.usage == "visits"


class CohortSource(NamedTuple):
    """One cohort of a run, with its sampler.

    Attributes:
        cohort: The open cohort.
        usage: The rows that the run reads from it.
        seed: The seed of its random streams, which differs between the cohorts of a run.
        sampler: The sampler of its usable training patients.
    """

    cohort: Cohort
    usage: RowUsage
    seed: int
    sampler: PatientSampler


class TrainingData(NamedTuple):
    """A run's objective and cohorts, as resolved at start-up.

    Attributes:
        objective_name: The objective's name in the registry.
        requirements: What that objective needs from the cohorts.
        sources: One for each cohort. The first is the main one, which alone has held-out splits.
        validation_patients: The main cohort's patients that validation scores. It can be empty.
        pools_visits: Whether a snapshot is a visit instead of an image.
    """

    objective_name: str
    requirements: DataRequirements
    sources: list[CohortSource]
    validation_patients: IntArray
    pools_visits: bool = False

    @property
    def cohorts(self) -> list[Cohort]:
        """Every cohort, with the main one first."""
        return [source.cohort for source in self.sources]

    @property
    def main_cohort(self) -> Cohort:
        """The cohort of `data.path`."""
        return self.sources[0].cohort

    @property
    def steps_per_epoch(self) -> int:
        """The number of steps in one epoch of the main cohort."""
        return self.sources[0].sampler.steps_per_epoch


def build_training_data(
    cohorts: Sequence[Cohort], config: Config, objective_name: str, requirements: DataRequirements
) -> TrainingData:
    """Select the patients of each cohort that an objective can use, and create their samplers.

    It also aligns each extra cohort's class order and `inputs` with the main cohort's, in place.

    Raises:
        TrajdistError: If a cohort's `use`, inputs or train split do not suit the objective, or
            `data.extra` takes the whole batch, or `validation.stop_after` has nothing to score.
    """
    _check_input_settings(cohorts[0], config, objective_name, requirements)
    for extra_cohort in cohorts[1:]:
        align_class_order(extra_cohort, cohorts[0].target)
    if requirements.is_early_warning:
        input_names = cohorts[0].inputs.names
        for extra_cohort in cohorts[1:]:
            extra_cohort.inputs = extra_cohort.inputs.align_columns(
                input_names, extra_cohort.location
            )
    usages: list[RowUsage] = list(config.data.cohort_usages)
    if requirements.usage != "both":
        if requirements.usage != "snapshots" and "snapshots" in usages:
            raise TrajdistError(
                f"the objective {objective_name} cannot train on a cohort with use=snapshots"
            )
        usages = [requirements.usage] * len(usages)
    batch_sizes = _compute_cohort_batch_sizes(config)
    validation_patients = _select_validation_patients(cohorts[0], config)
    has_scores = requirements.needs_labels and cohorts[0].has_label[validation_patients].any()
    if config.validation.stop_after and not has_scores:
        raise TrajdistError(
            "validation.stop_after needs a supervised objective, and labelled validation patients "
            f"in {cohorts[0].location}"
        )
    sources = []
    for index, (cohort, usage) in enumerate(zip(cohorts, usages, strict=True)):
        patients = _select_usable_patients(cohort, usage)
        if index == 0:
            patients = np.setdiff1d(patients, validation_patients, assume_unique=True)
        # Without the offset, equal row indices in two cohorts would get equal random values.
        seed = config.seed + (index << 32)
        sampler = PatientSampler(patients, batch_sizes[index], seed, spans_epochs=len(cohorts) > 1)
        has_label = cohort.has_label[patients]
        if (share := config.train.labelled_share) and has_label.any() and not has_label.all():
            sampler = LabelStratifiedSampler(patients, has_label, share, batch_sizes[index], seed)
        sources.append(CohortSource(cohort, usage, seed, sampler))
    pools_visits = config.snapshot.unit == "visit"
    return TrainingData(objective_name, requirements, sources, validation_patients, pools_visits)


def _check_input_settings(
    cohort: Cohort, config: Config, objective_name: str, requirements: DataRequirements
) -> None:
    """Raise if the objective does not support visit pooling, image sampling or feature vectors."""
    if config.snapshot.unit == "visit" and not requirements.supports_visit_pooling:
        raise TrajdistError(
            f"the objective {objective_name} does not support snapshot.unit=visit. Set "
            "snapshot.unit=image. A run that pools visits can still use its weights, with init."
        )
    if config.data.max_visit_images and requirements.is_early_warning:
        raise TrajdistError(
            f"the objective {objective_name} does not support data.max_visit_images. Set it to "
            "null."
        )
    if requirements.needs_pixels and cohort.header.feature_width:
        raise TrajdistError(
            f"the objective {objective_name} needs images, but {cohort.location} was packed with "
            "--features"
        )


def _select_validation_patients(cohort: Cohort, config: Config) -> IntArray:
    """Return the val split or, in a study, the training patients that early stopping holds out.

    A study's val split is the scored fold, which must not select the weights.
    """
    patients = select_labelled_training_patients(cohort)
    if cohort.is_for_study:
        fraction = STOPPING_FRACTION if config.validation.stop_after else 0
        shuffled_patients = shuffle_patients(patients, RandomStream.STOPPING, config.seed)
        return np.sort(shuffled_patients[: int(fraction * len(patients))])
    # Pretraining accepts a cohort without labels, on which no linear probe can be fitted.
    return cohort.get_split_patients("val") if len(patients) else patients


def check_training_data(training_data: TrainingData) -> None:
    """Check the shards, labels and compatibility of a run's cohorts.

    It logs a warning if the objective uses both branches and no step can have a trajectory.

    Raises:
        TrajdistError: If a shard is missing or truncated, an extra cohort is incompatible with the
            main one or contains its held-out images, or the objective's labels are missing.
    """
    requirements, sources = training_data.requirements, training_data.sources
    main_cohort = training_data.main_cohort
    for source in sources:
        splits = ["train", "val"] if source.cohort is main_cohort else ["train"]
        source.cohort.check_shards(*splits)
    for source in sources[1:]:
        depth_usage = select_depth_usage(get_depth_usage(other.cohort) for other in sources)
        raise_if_errors(
            f"cannot add {source.cohort.location} to {main_cohort.location}",
            [
                *_find_incompatibilities(source, main_cohort, requirements),
                *find_depth_conflicts(get_depth_usage(source.cohort), depth_usage, "this run"),
            ],
        )
    labelled_sources = [
        source for source in sources if source.cohort.has_label[source.sampler.patients].any()
    ]
    if not requirements.needs_labels:
        return
    if training_data.pools_visits:
        conflicts = chain(*map(find_visit_conflicts, training_data.cohorts))
        raise_if_errors("cannot use snapshot.unit=visit", conflicts)
    if not labelled_sources or labelled_sources[0] is not sources[0]:
        raise TrajdistError(
            f"the cohort {main_cohort.location} has no labelled image in its train split"
        )
    has_labelled_snapshots = any(source.usage != "trajectories" for source in labelled_sources)
    if requirements.usage == "both" and not has_labelled_snapshots:
        raise TrajdistError(
            "no cohort gives labelled snapshots, which the predictor needs. Set data.use to both "
            "or snapshots."
        )
    if requirements.usage == "both" and not any(map(_has_training_trajectories, sources)):
        cause = "no training patient has two dated visits before any event"
        if all(source.usage == "snapshots" for source in sources):
            cause = "data.use is snapshots, and no cohort in data.extra provides trajectories"
        elif any(source.cohort.has_trajectory[source.sampler.patients].any() for source in sources):
            cause = (
                "each series is used only as snapshots, or has a label only at its first visit "
                "(see data.use and --label-scope)"
            )
        unit = "visits" if training_data.pools_visits else "images"
        logger.warning(
            f"no step of this run can have a trajectory: {cause}. The snapshot branch will train "
            f"on single {unit} and learn nothing from histories."
        )


def _select_usable_patients(cohort: Cohort, usage: RowUsage) -> IntArray:
    """Return the training patients who have rows for `usage`, and raise if there are none."""
    if cohort.list_splits() == ["test"]:
        raise TrajdistError(
            f"the cohort {cohort.location} has no patient in its train split, because all are in "
            "the test split. Pass it to `trajdist evaluate` as --data, or pack it without --test 1."
        )
    patients = cohort.get_split_patients("train")
    if usage == "trajectories":
        patients = patients[cohort.has_trajectory[patients]]
    elif usage == "snapshots":
        max_channels = np.maximum.reduceat(cohort.channel_counts, cohort.patient_row_offsets[:-1])
        patients = patients[max_channels[patients] > 0]
    if len(patients) == 0:
        missing = {"trajectories": "history", "snapshots": "image"}.get(usage, "patient")
        raise TrajdistError(f"the cohort {cohort.location} has no {missing} in its train split")
    return patients


def _has_training_trajectories(source: CohortSource) -> bool:
    """Return whether a training patient of `source` has a trajectory of two or more visits."""
    cohort, patients = source.cohort, source.sampler.patients
    candidates = patients[cohort.has_trajectory[patients]]
    for start in range(0, len(candidates), PATIENTS_PER_SCAN):
        group = candidates[start : start + PATIENTS_PER_SCAN]
        selection = select_scoring_rows(cohort, group, max_visits=2, usage=source.usage)
        if (cohort.visit_indices[selection.rows[selection.in_trajectory]] > 0).any():
            return True
    return False


def get_training_checksums(sources: Sequence[CohortSource]) -> IntArray:
    """Return the checksums of every image in the train splits of `sources`."""
    return np.concatenate([source.cohort.get_split_checksums("train") for source in sources])


def _compute_cohort_batch_sizes(config: Config) -> list[int]:
    """Return each cohort's number of patients per step. The main cohort gets the remainder."""
    batch_size = config.train.batch_size
    extra_sizes = [max(round(extra.share * batch_size), 1) for extra in config.data.extra]
    if sum(extra_sizes) >= batch_size:
        raise TrajdistError(
            f"data.extra takes all train.batch_size={batch_size} patients of a step, and leaves "
            "none for data.path. Lower its shares, or raise train.batch_size."
        )
    return [batch_size - sum(extra_sizes), *extra_sizes]


def _find_incompatibilities(
    source: CohortSource, main_cohort: Cohort, requirements: DataRequirements
) -> Iterator[str]:
    """Yield a message for each reason why `source` cannot be mixed with `main_cohort`."""
    extra_cohort = source.cohort
    size, main_size = extra_cohort.header.size, main_cohort.header.size
    width, main_width = extra_cohort.header.feature_width, main_cohort.header.feature_width
    yield from find_preprocessing_conflicts(
        extra_cohort.header.preprocessing, main_cohort.header.preprocessing, "data.path"
    )
    if width and main_width and width != main_width:
        yield f"its feature vectors have {width} values, but those of data.path have {main_width}"
    if size != main_size and not (width or main_width):
        yield f"its images are {size} px. Pack it with --size {main_size}."
    if requirements.needs_labels:
        target, main_target = extra_cohort.target, main_cohort.target
        is_early_warning = target.is_early_warning or main_target.is_early_warning
        for message in find_target_conflicts(extra_cohort, main_target, "data.path"):
            yield f"{message} To use only its images, pack it with --label none."
        yield from find_label_conflicts(extra_cohort, main_cohort.label_name, "data.path")
        has_same_unit = extra_cohort.header.times_are_days == main_cohort.header.times_are_days
        needs_same_unit = is_early_warning or target.depends_on_time_unit or main_cohort.horizon
        if needs_same_unit and not has_same_unit:
            yield "the times of both cohorts must be dates, or else numbers in the same unit"
    held_out_checksums = main_cohort.get_split_checksums("val", "test")
    if shared_count := np.isin(held_out_checksums, get_training_checksums([source])).sum():
        yield f"the extra cohort would train on {shared_count} val or test images of data.path"
