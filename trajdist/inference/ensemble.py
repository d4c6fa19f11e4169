"""Ensembles: which models may be combined, and how their outputs are averaged."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trajdist.artifacts.weights import check_plugins_imported, read_model_info
from trajdist.cohort.target import is_label_name_compatible
from trajdist.errors import raise_if_errors
from trajdist.models.spec import ModelSpec
from trajdist.registry import OBJECTIVES
from trajdist.tasks import build_task
from trajdist.tasks.base import Task
from trajdist.tasks.survival import SurvivalTask
from trajdist.utils.files import compute_sha256


def check_ensemble_members(weights_paths: Sequence[Path]) -> None:
    """Raise unless the models predict the same outputs from the same preprocessed inputs.

    Their backbones, `image_size`, training data and calibration may differ. A single model is
    always accepted.

    Raises:
        TrajdistError: If a file is corrupt, a task needs a plugin that is not imported, or the
            outputs cannot be averaged. The message lists every difference.
    """
    if len(weights_paths) < 2:
        return
    specs = [read_model_info(path).spec for path in weights_paths]
    for path, spec in zip(weights_paths, specs, strict=True):
        check_plugins_imported(path, spec, ["task"])
    errors = [
        f"{path} has the objective {spec.objective}, which makes no predictions"
        for path, spec in zip(weights_paths, specs, strict=True)
        if spec.objective in OBJECTIVES and OBJECTIVES[spec.objective].uses_linear_probe
    ]
    if not errors:
        errors += _find_duplicates(weights_paths)
        # Each pair is compared, because an unrecorded setting is compatible with any other.
        for index, spec in enumerate(specs):
            for earlier_path, earlier_spec in zip(weights_paths[:index], specs, strict=False):
                differences = [
                    f"{name}: {value} in {weights_paths[index]}, but {expected} in {earlier_path}"
                    for name, value, expected in _find_differences(spec, earlier_spec)
                ]
                errors += differences
                if differences:
                    break
    raise_if_errors("these models cannot be averaged as an ensemble", errors)


def align_outputs(outputs: Tensor, task: Task, first_task: Task) -> Tensor:
    """Convert a member's `outputs` to the columns of the first member.

    Only survival outputs change, because each run fits its own time intervals.
    """
    if isinstance(task, SurvivalTask) and task.output_names != first_task.output_names:
        return task.interpolate_risks(outputs, first_task.fitted_parameters)
    return outputs


def average_outputs(
    outputs: Sequence[NDArray[np.float64]], tasks: Sequence[Task]
) -> NDArray[np.float64]:
    """Return the mean [n, outputs] of the members' calibrated `outputs`, after `align_outputs`.

    The mean is the prediction of an equally weighted mixture of the members, for every built-in
    task. Class and grade probabilities still sum to 1, cumulative risks still increase with time,
    and a regression's outputs are in the label's unit, whatever each member's standardization.
    """
    aligned_outputs = [
        align_outputs(torch.from_numpy(member_outputs), task, tasks[0]).numpy()
        for member_outputs, task in zip(outputs, tasks, strict=True)
    ]
    return np.asarray(np.mean(aligned_outputs, axis=0, dtype=np.float64))


def _find_duplicates(weights_paths: Sequence[Path]) -> Iterator[str]:
    """Yield a message for each file that has the same content as an earlier one."""
    paths_by_digest: dict[str, Path] = {}
    for path in weights_paths:
        digest = compute_sha256(path)
        if digest in paths_by_digest:
            yield f"{path} has the same weights as {paths_by_digest[digest]}. Pass each model once."
        paths_by_digest.setdefault(digest, path)


def _find_differences(spec: ModelSpec, other: ModelSpec) -> Iterator[tuple[str, object, object]]:
    """Yield the name and both values of each setting that prevents averaging two models."""
    task, other_task = build_task(spec), build_task(other)
    if not task.target.is_compatible_with(other_task.target):
        yield "task", task.target, other_task.target
        return
    if not is_label_name_compatible(spec.predicted_name, other.predicted_name):
        yield "label name", repr(spec.predicted_name), repr(other.predicted_name)
    outputs_are_classes = all(
        member.output_names == member.target.classes for member in (task, other_task)
    )
    is_alignable = task.target.is_survival and not (spec.custom_task or other.custom_task)
    if not (outputs_are_classes or is_alignable) and task.output_names != other_task.output_names:
        yield "outputs", task.output_names, other_task.output_names
    if not spec.preprocessing.has_same_effect(other.preprocessing):
        options = [model.preprocessing.format_options() or "none" for model in (spec, other)]
        yield "preprocessing options", options[0], options[1]
    other_settings = _get_shared_settings(other)
    for name, value in _get_shared_settings(spec).items():
        if value != other_settings.get(name, value):
            yield name, value, other_settings[name]


def _get_shared_settings(spec: ModelSpec) -> dict[str, object]:
    """Return the settings that members must share, by name, omitting any that has no effect."""
    settings: dict[str, object] = {
        "objective": spec.objective,
        "data.horizon": spec.horizon or "none",
        "snapshot.unit": spec.snapshot.unit,
    }
    if spec.horizon or build_task(spec).target.depends_on_time_unit:
        settings["times"] = "dates" if spec.times_are_days else "numbers"
    if spec.input_feature_width:
        settings["feature width"] = spec.input_feature_width
    elif spec.has_images:
        settings["pack --size"] = spec.stored_size
        settings["pack --depth-mapping"] = spec.depth_mapping
    if spec.histories:
        columns = {scale.name.partition("=")[0] for scale in spec.histories.inputs}
        settings["inputs"] = ["images"] * spec.has_images + sorted(columns)
    return settings
