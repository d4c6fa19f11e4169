"""Checks before an evaluation: the cohort must suit the model, and the split must be held out."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trajdist.artifacts.overlap import (
    OverlapFinder,
    OverlapReport,
    describe_image_copies,
    describe_patient_overlap,
)
from trajdist.artifacts.provenance import read_image_provenance, read_patient_provenance
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import (
    ModelInfo,
    check_plugins_imported,
    get_model_depth_usage,
    read_model_info,
)
from trajdist.cohort.class_matching import align_class_order
from trajdist.cohort.compatibility import (
    find_depth_conflicts,
    find_label_conflicts,
    find_target_conflicts,
    get_depth_usage,
)
from trajdist.cohort.reader import Cohort
from trajdist.config.schema import Config
from trajdist.data.bags import find_visit_conflicts
from trajdist.data.selection import (
    apply_split_settings,
    apply_visit_settings,
    hide_training_labels,
)
from trajdist.distributed import collectives
from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.imaging.preprocessing import find_preprocessing_conflicts
from trajdist.registry import OBJECTIVES
from trajdist.tasks import build_task


class OverlapStatus(NamedTuple):
    """The outcome of the overlap checks. The field names are keys of metrics.json.

    Attributes:
        patient_overlap: The result of the patient check, or None for a run's own train split.
        image_copies: The result of the check for re-encoded copies, or None likewise.
        missing_cohorts: The last known locations of the training cohorts that were not found.
    """

    patient_overlap: str | None
    image_copies: str | None
    missing_cohorts: list[str]


def open_evaluation_cohort(
    run_directory: RunDirectory,
    weights_path: Path,
    split: str,
    cohort_location: str | None,
    training_cohort_locations: Sequence[str] = (),
    allows_unrelated_cohorts: bool = False,
) -> tuple[ModelInfo, Cohort, OverlapStatus]:
    """Open the cohort to evaluate on, and check that the model may be scored on `split`.

    Every rank must call this function. The run's `data.horizon` and `data.first_visits` are applied
    to any cohort, and the settings that select patients only to its own training cohort. For
    early warning, the cohort's inputs are aligned with the model's.

    Args:
        run_directory: The run that trained the model.
        weights_path: The weights to evaluate.
        split: The split to score.
        cohort_location: The cohort to score, or None for the run's training cohort.
        training_cohort_locations: The new locations of training cohorts that have moved.
        allows_unrelated_cohorts: Whether some of those may belong to other runs.

    Returns:
        The model's description, the cohort, and the outcome of the overlap checks. The description
        has no calibration if the calibration was fitted on images or patients of `split`, unless
        that is the run's own validation split.

    Raises:
        TrajdistError: If the cohort is incompatible with the model, or `split` contains patients or
            images that trained or selected the weights.
    """
    model_info = read_model_info(weights_path)
    config = run_directory.read_config()
    check_plugins_imported(weights_path, model_info.spec)
    main_fingerprint = model_info.cohorts[0]
    moved_cohorts = list(map(Cohort, training_cohort_locations))
    main_locations = (
        moved.location for moved in moved_cohorts if moved.fingerprint == main_fingerprint
    )
    try:
        cohort = Cohort(cohort_location or next(main_locations, config.data.path))
    except TrajdistError as error:
        hint = "" if cohort_location else " If it has moved, give its location as --training-data."
        raise TrajdistError(f"{error}{hint}") from None
    is_training_cohort = cohort.fingerprint == main_fingerprint
    if not cohort_location and not is_training_cohort:
        raise TrajdistError(
            f"{cohort.location} has changed since training. To score it anyway, pass it as --data."
        )
    if is_training_cohort and split == "all":
        raise TrajdistError(
            f"--split all would score the patients of {cohort.location} that the model was trained "
            "on. Give another cohort with --data, or use --split test."
        )
    align_class_order(cohort, build_task(model_info.spec).target)
    apply_run_settings(cohort, config, is_training_cohort)
    has_validation_images = collectives.run_on_main_and_broadcast(
        partial(_check_cohort, cohort, split, model_info, run_directory)
    )
    overlap_status, has_validation_patients = collectives.run_on_main_and_broadcast(
        partial(
            _check_overlap,
            cohort,
            split,
            model_info,
            run_directory,
            moved_cohorts,
            allows_unrelated_cohorts,
        )
    )
    if has_validation_images or has_validation_patients:  # the calibration was fitted on those
        model_info = model_info.model_copy(update={"calibration": None})
    if early_warning_spec := model_info.spec.histories:
        input_names = [scale.name for scale in early_warning_spec.inputs]
        cohort.inputs = cohort.inputs.align_columns(input_names, cohort.location)
    return model_info, cohort, overlap_status


def apply_run_settings(cohort: Cohort, config: Config, is_training_cohort: bool) -> None:
    """Apply a run's selection of visits and, in its training cohort, of patients and labels."""
    if is_training_cohort:
        apply_split_settings(cohort, config.data)
    apply_visit_settings(cohort, config.data)
    if is_training_cohort:
        hide_training_labels(cohort, config.data.labelled_patients, config.seed)


def _check_cohort(
    cohort: Cohort, split: str, model_info: ModelInfo, run_directory: RunDirectory
) -> bool:
    """Raise if `cohort` is incompatible, or `split` has images that trained or selected the model.

    Images are compared by checksum. The run's own train and val splits are allowed. The shards of
    `split` are checked too.

    Returns:
        Whether `split` contains validation images of the run, and is not its own validation split.
    """
    errors = list(_find_incompatibilities(cohort, split, model_info))
    rows = np.flatnonzero(cohort.get_split_row_mask(split))
    provenance = read_image_provenance(run_directory.image_provenance_path)
    training_rows = rows[np.isin(cohort.checksums[rows], provenance.training_checksums)]
    validation_rows = rows[np.isin(cohort.checksums[rows], provenance.validation_checksums)]
    is_training_cohort = cohort.fingerprint == model_info.cohorts[0]
    split_description = "splits" if split == "all" else f"{split} split"
    # Overlap is expected if `split` is the run's own train or val split.
    if len(training_rows) and not (is_training_cohort and split == "train"):
        patient_count = len(set(cohort.patient_indices[training_rows]))
        errors.append(
            f"the model was trained on {len(training_rows)} of the {len(rows)} images in its "
            f"{split_description}, from {patient_count} patients, so scores would be inflated"
        )
    has_validation_images = len(validation_rows) > 0 and not (is_training_cohort and split == "val")
    if has_validation_images and model_info.score:
        errors.append(
            f"these weights were selected by their score on {len(validation_rows)} images of its "
            f"{split_description}. The last weights were not: add --weights last."
        )
    raise_if_errors(f"cannot evaluate on {cohort.location}", errors)
    cohort.check_shards(split)
    return has_validation_images


def _find_incompatibilities(cohort: Cohort, split: str, model_info: ModelInfo) -> Iterator[str]:
    """Yield a message for each reason that the model cannot be scored on `split` of `cohort`."""
    spec, header = model_info.spec, cohort.header
    target = build_task(spec).target
    uses_linear_probe = OBJECTIVES[spec.objective].uses_linear_probe
    if split not in [*cohort.list_splits(), "all"]:
        available_splits = " and ".join(cohort.list_splits())
        yield f"it has no {split} split, only {available_splits}. Choose one with --split."
    if uses_linear_probe and split == "all":
        yield "a linear probe is fitted to its train split, so use --split test instead of all"
    is_early_warning = target.is_early_warning or cohort.target.is_early_warning
    yield from find_target_conflicts(cohort, target, "the model")
    depends_on_time_unit = is_early_warning or target.depends_on_time_unit or cohort.horizon
    if depends_on_time_unit and header.times_are_days != spec.times_are_days:
        yield "its times and the model's training times must be both dates or both numbers"
    if not header.channels and spec.has_images:
        yield "it has no images, but the model needs images"
    if uses_linear_probe and not cohort.has_label[cohort.get_split_patients("train")].any():
        yield "a pretrained ViT is scored by a linear probe, which needs a labelled train split"
    if header.channels:
        yield from find_preprocessing_conflicts(
            header.preprocessing, spec.preprocessing, "the model"
        )
    if spec.pools_visits:
        yield from find_visit_conflicts(cohort)
    if header.feature_width and spec.input_feature_width:
        if header.feature_width != spec.input_feature_width:
            yield (
                f"its features have width {header.feature_width}, and the model's have "
                f"{spec.input_feature_width}. Use the same feature extractor."
            )
    elif header.size and spec.stored_size and header.channels and header.size != spec.stored_size:
        yield f"its images are {header.size} px. Pack it with --size {spec.stored_size}."
    if cohort.fingerprint != model_info.cohorts[0]:
        model_usage = get_model_depth_usage(spec)
        yield from find_depth_conflicts(get_depth_usage(cohort), model_usage, "the model")
        if not uses_linear_probe:  # a probe is fitted to this cohort's labels
            yield from find_label_conflicts(cohort, spec.predicted_name, "the model")


def _check_overlap(
    cohort: Cohort,
    split: str,
    model_info: ModelInfo,
    run_directory: RunDirectory,
    training_cohorts: Sequence[Cohort],
    allows_unrelated_cohorts: bool,
) -> tuple[OverlapStatus, bool]:
    """Raise if a patient of `split`, or a copy of one of its images, influenced the weights.

    The run's own train split is exempt. `training_cohorts` are those from `--training-data`, and
    each must be a cohort that the model was trained on, unless `allows_unrelated_cohorts`.

    Returns:
        The outcome of the checks, and whether `cohort` is an external cohort that contains
        validation patients of the run.
    """
    config = run_directory.read_config()
    is_training_cohort = cohort.fingerprint == model_info.cohorts[0]
    has_external_data = len(model_info.cohorts) > 1 or any(path for _, path in config.init)
    locations = [
        *(training_cohort.location for training_cohort in training_cohorts),
        *config.data.cohort_paths,
        cohort.location,
    ]
    exposures = []
    if has_external_data or not is_training_cohort:
        exposures = read_patient_provenance(run_directory, model_info, locations)
    fingerprints = {*model_info.cohorts, *(exposure.fingerprint for exposure in exposures)}
    if not allows_unrelated_cohorts:
        _check_training_cohorts(training_cohorts, fingerprints)
    if is_training_cohort and split == "train":
        return OverlapStatus(None, None, []), False
    roles = {"trained"} if is_training_cohort and split == "val" else {"trained", "selected"}
    finder = OverlapFinder(
        cohort, cohort.list_splits() if split == "all" else [split], locations, training_cohorts
    )
    # A run that has a provenance record searched its own cohort for copies when it started.
    training_overlap = finder.find_overlap(
        (exposure for exposure in exposures if exposure.role in roles),
        should_search_copies=not is_training_cohort,
    )
    has_provenance = run_directory.patient_provenance_path.exists()
    if is_training_cohort and has_external_data and not has_provenance:
        training_overlap.are_copies_checked = False
    validation_overlap = OverlapReport()
    if not is_training_cohort:
        validation_overlap = finder.find_overlap(
            exposure for exposure in exposures if exposure.role == "validated"
        )
    errors = list(training_overlap.errors)
    if validation_overlap.errors and model_info.score:
        errors += validation_overlap.errors
        errors.append("Validation selected these weights, but not the last: add --weights last.")
    raise_if_errors(f"cannot evaluate on {cohort.location}, since scores would be inflated", errors)
    overlaps = [training_overlap, validation_overlap]
    status = OverlapStatus(
        describe_patient_overlap(overlaps),
        describe_image_copies(overlaps),
        sorted({location for report in overlaps for location in report.missing_cohort_locations}),
    )
    return status, bool(validation_overlap.errors)


def _check_training_cohorts(training_cohorts: Sequence[Cohort], fingerprints: set[str]) -> None:
    """Raise if a cohort from `--training-data` has none of the recorded `fingerprints`."""
    errors = [
        f"{cohort.location} is not a cohort that the model was trained on: its images, labels, "
        "times or split differ"
        for cohort in training_cohorts
        if cohort.fingerprint not in fingerprints
    ]
    raise_if_errors("cannot use --training-data", errors)
