"""Prediction with an early-warning model: risks at each visit of a manifest."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trajdist.artifacts.weights import read_model, read_model_info
from trajdist.cohort.index import CohortIndex, IntArray
from trajdist.cohort.inputs import TabularInputs
from trajdist.data.planner import split_scoring_groups
from trajdist.data.trajectories import pad_trajectories
from trajdist.errors import TrajdistError
from trajdist.imaging.images import reject_volume_slices
from trajdist.inference.ensemble import average_outputs, check_ensemble_members
from trajdist.inference.image_sources import ModelInput, list_input_files
from trajdist.inference.prediction_inputs import build_pack_options, read_table_inputs
from trajdist.inference.predictor import get_default_device
from trajdist.inference.samples import encode_samples
from trajdist.ingest.index_builder import build_index_data
from trajdist.ingest.manifest.parser import read_manifest
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.reader import TABLE_SUFFIXES
from trajdist.ingest.tables.sources import load_table
from trajdist.models.early_warning import EarlyWarningModel
from trajdist.tasks import build_task
from trajdist.utils.parallel import open_process_pool
from trajdist.utils.progress import ProgressReporter


def predict_visit_risks(
    weights_paths: Sequence[Path],
    input_paths: Sequence[Path],
    manifest_options: dict[str, Any],
    should_show_progress: bool,
) -> pd.DataFrame:
    """Predict the risk of each event at every visit of a manifest.

    Args:
        weights_paths: The weights of an early-warning model, or of each member of an ensemble. The
            manifest is read with the options that the first one stores.
        input_paths: Exactly one manifest.
        manifest_options: `PackOptions` fields that override those stored with the model.
        should_show_progress: Whether to display a progress bar.

    Returns:
        One row per visit, in manifest order: patient, series (if used), time and the risks.

    Raises:
        TrajdistError: If the input is not one manifest, or does not match the model's inputs.
    """
    if len(input_paths) > 1 or not input_paths[0].name.lower().endswith(TABLE_SUFFIXES):
        raise TrajdistError(
            "an early-warning model predicts from one manifest, with a row for each visit"
        )
    check_ensemble_members(weights_paths)
    models = list(map(_load_model, weights_paths))
    pack_options = _build_pack_options(models[0], manifest_options)
    index, identifiers = _build_index_from_manifest(input_paths[0], pack_options, models[0])
    member_inputs = [
        index.inputs.align_columns(
            [scale.name for scale in model.early_warning_spec.inputs], str(input_paths[0])
        )
        for model in models
    ]
    patient_groups = split_scoring_groups(index, np.arange(len(index.split_indices)), world_size=1)
    batches, completed_count = [], 0
    with ProgressReporter("row", len(identifiers), is_visible=should_show_progress) as progress:
        for row_indices in map(index.get_patient_rows, patient_groups):
            row_inputs = identifiers["inputs"].iloc[row_indices].tolist()
            sample_rows, member_features = _encode_rows(models, row_indices, row_inputs)
            members = zip(models, member_inputs, member_features, strict=True)
            batches.append(
                [_compute_visit_logits(*member, index, sample_rows) for member in members]
            )
            completed_count += len(row_indices)
            progress.update_progress(completed_count)
    member_risks, tasks = [], [build_task(model.spec) for model in models]
    batches_by_member = zip(*batches, strict=True)
    for path, task, member_batches in zip(weights_paths, tasks, batches_by_member, strict=True):
        visit_rows, logits = map(np.concatenate, zip(*member_batches, strict=True))
        calibration = read_model_info(path).calibration
        member_risks.append(task.compute_calibrated_outputs(logits, calibration))
    risk_table = tasks[0].build_output_table(average_outputs(member_risks, tasks))
    key_columns = ["patient", "series", "time"] if pack_options.series else ["patient", "time"]
    visits = identifiers.iloc[visit_rows][key_columns]
    return visits.join(risk_table.set_axis(visits.index)).sort_index()


def _load_model(weights_path: Path) -> EarlyWarningModel:
    model = read_model(weights_path).to(get_default_device()).eval()
    assert isinstance(model, EarlyWarningModel)
    return model


def _build_pack_options(model: EarlyWarningModel, overrides: dict[str, Any]) -> PackOptions:
    """Return the model's stored manifest options with `overrides`, without labels or splits."""
    spec = model.early_warning_spec
    # The one-hot inputs of a categorical column are named COLUMN=VALUE.
    categorical_columns = [
        scale.name.partition("=")[0] for scale in spec.inputs if "=" in scale.name
    ]
    options = spec.reading | overrides | {"categorical": categorical_columns}
    return build_pack_options(model.spec, options)


def _build_index_from_manifest(
    manifest_path: Path, pack_options: PackOptions, model: EarlyWarningModel
) -> tuple[CohortIndex, pd.DataFrame]:
    """Index a manifest in memory, without packing its images, and check it against `model`.

    Returns:
        The index, and a table with the identifiers and the image `inputs` of each index row.
    """
    with open_process_pool() as pool:
        table = load_table(manifest_path, pack_options, pool)
        manifest = read_manifest(table, pack_options)
    image_names = manifest.identifiers["image"].loc[lambda name: name != ""]
    if manifest.times_are_days != model.spec.times_are_days:
        time_format = "dates" if model.spec.times_are_days else "numbers, in its training unit"
        table.report.general_errors.append(f"the model needs the times as {time_format}")
    if len(image_names) and not model.early_warning_spec.has_images:
        table.report.general_errors.append("the model reads no images: add --image none")
    inputs_by_row = read_table_inputs(table, image_names, manifest_path, pack_options)
    if not (pack_options.preprocessing.volume or pack_options.preprocessing.features):
        reject_volume_slices(list_input_files(chain.from_iterable(inputs_by_row.values())))
    index_data = build_index_data(manifest, pack_options, image_names, image_names[:0])
    index = CohortIndex(index_data.schema, index_data.image_columns, index_data.patient_columns)
    table.report.log_summary()
    inputs = pd.Series({row: inputs_by_row.get(row, []) for row in index_data.row_indices})
    return index, manifest.identifiers.assign(inputs=inputs).loc[index_data.row_indices]


@torch.inference_mode()
def _encode_rows(
    models: list[EarlyWarningModel], row_indices: IntArray, row_inputs: list[list[ModelInput]]
) -> tuple[IntArray, Sequence[Tensor | None]]:
    """Decode the `row_inputs` of each of `row_indices` once, and encode them with each model.

    Returns:
        `row_indices`, repeated for each slice or tile as in a cohort, and each model's features
        [samples, width], or None if it reads no images.
    """
    if not models[0].early_warning_spec.has_images:
        return row_indices, [None] * len(models)
    device, encoders = (
        get_default_device(),
        [(model.temporal.backbone, model.spec) for model in models],
    )
    inputs: list[Any] = list(chain.from_iterable(row_inputs))
    batches = list(encode_samples(encoders, inputs, device))
    empty_features = [torch.zeros(0, backbone.width, device=device) for backbone, _ in encoders]
    member_batches = zip(empty_features, *(features for _, features in batches), strict=True)
    input_rows = np.repeat(np.arange(len(row_indices)), list(map(len, row_inputs)))
    sample_rows = input_rows[[info.source_index for infos, _ in batches for info in infos]]
    sample_counts = np.bincount(sample_rows, minlength=len(row_indices))
    return row_indices.repeat(sample_counts.clip(min=1)), list(map(torch.cat, member_batches))


@torch.inference_mode()
def _compute_visit_logits(
    model: EarlyWarningModel,
    inputs: TabularInputs,
    features: Tensor | None,
    index: CohortIndex,
    row_indices: IntArray,
) -> tuple[IntArray, Any]:
    """Run `model` on the histories in `row_indices`, which are all the rows of some patients.

    `inputs` are those of `index`, in the model's order. `features` and `row_indices` come from
    `_encode_rows`.

    Returns:
        One index row for each visit [visits], and the logits [visits, events].
    """
    device = get_default_device()
    trajectories, visit_rows = pad_trajectories(
        index.series_indices[row_indices],
        index.visit_indices[row_indices],
        index.times[row_indices],
        index.has_image(row_indices),
        inputs.stack_rows(row_indices),
    )
    visit_mask = trajectories.visit_mask
    padded_logits = model(
        features,
        visit_indices=trajectories.visit_indices.to(device),
        visit_mask=visit_mask.to(device),
        times=trajectories.times.to(device),
        inputs=trajectories.inputs.to(device),
    )
    return row_indices[visit_rows[visit_mask.numpy()]], padded_logits.cpu()[visit_mask].numpy()
