"""The methods section of a report, generated from the runs' configs and recorded versions."""

import json
import platform
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import ModelInfo
from trajdist.config.schema import Config, EncoderConfig
from trajdist.metrics.bootstrap import RESAMPLE_COUNT
from trajdist.metrics.summary import format_setting, format_survival_horizon, join_names
from trajdist.models.spec import ModelSpec
from trajdist.tasks.base import Task
from trajdist.version import __version__

SOFTWARE_TITLES = {
    "accelerate": "Accelerate",
    "cuda": "CUDA",
    "deepspeed": "DeepSpeed",
    "numpy": "NumPy",
    "python": "Python",
    "scipy": "SciPy",
    "torch": "PyTorch",
}
ALIGNMENT_DESCRIPTIONS = {
    "conditional": "the maximum mean discrepancy (MMD) of their embeddings within each class",
    "cross_visit": "a term that makes the embeddings of a patient's visits agree",
    "kernel": "the Gaussian-kernel maximum mean discrepancy (MMD) of their embeddings",
    "linear": "the linear maximum mean discrepancy (MMD) of their embeddings",
    "paired": "distillation from each history to its own images",
}
OPTIMIZER_TITLES = {"adamw": "AdamW", "sgd": "SGD with momentum"}


class DescribedRun(NamedTuple):
    """A run, and the metadata of the weights that were scored."""

    run_directory: RunDirectory
    config: Config
    model_info: ModelInfo


def describe_methods(
    runs: Sequence[DescribedRun], task: Task, results: dict[str, Any]
) -> list[str]:
    """Return paragraphs on each run's model and training, on the statistics and on the software.

    Args:
        runs: The run, or the members of the ensemble.
        task: The task.
        results: The contents of metrics.json.
    """
    paragraphs = [
        " ".join(
            [
                *_describe_model(run),
                *_describe_data(run, task),
                *_describe_training(run),
                *_describe_selection(run, task),
            ]
        )
        for run in runs
    ]
    if len(runs) > 1:
        paragraphs = [
            f"Member {member['run']}. {paragraph}"
            for member, paragraph in zip(results["members"], paragraphs, strict=True)
        ]
        is_calibrated = task.is_calibrated and all(run.model_info.calibration for run in runs)
        outputs = "calibrated outputs" if is_calibrated else "outputs"
        paragraphs.append(
            f"The ensemble is the unweighted mean of its {len(runs)} members' {outputs}."
            + " Their risks were interpolated to the first member's times."
            * task.target.is_survival
        )
    statistics = " ".join(_describe_statistics(runs, task, results))
    return [*paragraphs, statistics, _describe_software(runs)]


def _describe_model(run: DescribedRun) -> Iterator[str]:
    """Yield sentences on the inputs and the networks."""
    config, spec = run.config, run.model_info.spec
    yield from spec.preprocessing.describe_steps()
    if spec.has_images and not spec.input_feature_width:
        yield (
            f"Images were fitted into {spec.stored_size} × {spec.stored_size} pixels with their "
            f"aspect ratio kept, and given to the network at {spec.image_size} pixels."
        )
    has_snapshot_branch = spec.objective != "trajectory" and not spec.is_early_warning
    if has_snapshot_branch and not spec.input_feature_width:
        yield f"Single images were encoded by {_describe_encoder(config, spec, 'snapshot')}."
    if spec.pools_visits:
        yield f"The images of a visit were combined by {spec.snapshot.image_pooling} pooling."
    if spec.objective != "pretraining":
        encoder = ""
        if spec.temporal.shares_backbone:
            encoder = " on the same features"
        elif spec.has_images and not spec.input_feature_width:
            encoder = f" on the features of {_describe_encoder(config, spec, 'temporal')}"
        yield (
            f"Histories of up to {config.data.max_visits} visits were encoded by a temporal "
            f"convolutional network with attention{encoder}."
        )
    if spec.histories and spec.histories.inputs:
        columns = dict.fromkeys(scale.name.partition("=")[0] for scale in spec.histories.inputs)
        yield f"Its tabular inputs were {join_names(list(columns))}."
    if spec.objective == "joint":
        method = config.align.method
        term = ALIGNMENT_DESCRIPTIONS.get(method, f"the alignment {method!r}")
        alignment = f"with {term} (weight {config.align.weight:g})"
        yield (
            f"Both branches were trained on the labels, "
            f"{'without alignment' if method == 'none' else alignment}. Only the single-"
            f"{'visit' if spec.pools_visits else 'image'} branch is deployed."
        )
    elif spec.objective == "pretraining":
        yield "It was pretrained without labels, and is scored by a linear probe of its features."
    elif spec.objective not in ("trajectory", "early_warning"):
        yield f"The objective was {spec.objective!r}, from a plugin."


def _describe_encoder(config: Config, spec: ModelSpec, branch: str) -> str:
    """Describe the backbone of the "snapshot" or "temporal" branch, with its initialization."""
    encoder: EncoderConfig = getattr(config, branch)
    source_path = getattr(config.init, branch) or encoder.weights
    details = [f"initialized with {'pretrained' if encoder.pretrained else 'random'} weights"]
    if source_path:
        details = [f"initialized from {source_path.name}"]
    if encoder.mean or encoder.std:
        mean, std = (values or "as published" for values in (encoder.mean, encoder.std))
        details.append(f"input mean {mean} and standard deviation {std}")
    is_frozen = {f"{branch}.backbone", branch} & {*config.train.freeze}
    if is_frozen or not (config.train.backbone_lr_scale or encoder.lora_rank):
        details.append("frozen")
    else:
        adapter = f" with LoRA of rank {encoder.lora_rank}" * bool(encoder.lora_rank)
        frozen_blocks = f" after block {encoder.frozen_blocks}" * bool(encoder.frozen_blocks)
        details.append(f"fine-tuned{adapter}{frozen_blocks}")
    name = getattr(spec, branch).backbone
    if encoder.local_directory and not getattr(config.init, branch):  # `init` replaces that source
        name = encoder.local_directory.name
    return f"{name} ({'; '.join(details)})"


def _describe_data(run: DescribedRun, task: Task) -> Iterator[str]:
    """Yield sentences on the splits, the selection of patients and visits, and the labels."""
    data, spec = run.config.data, run.model_info.spec
    row_name = "images" if spec.has_images and not spec.input_feature_width else "rows"
    counts = [
        f"{counts['patients']:,} patients ({counts['images']:,} {row_name}) for "
        + name.replace(", ", " from ")  # as in "training, cohort 2"
        for name, counts in run.model_info.data.items()
        if counts["patients"]
    ]
    fold = "" if data.fold is None else f", with fold {data.fold} for validation"
    yield f"The data were split by patient{fold}{': ' * bool(counts)}{join_names(counts)}."
    if data.min_visits:
        yield f"Patients without a series of {data.min_visits} visits were excluded."
    if data.first_visits:
        yield f"Each series was cut after visit {data.first_visits}."
    if data.patients:
        yield f"The training split was limited to a random sample of {data.patients:,} patients."
    for extra in data.extra:
        yield (
            f"The cohort {format_setting(extra.path)} supplied {extra.share:.0%} of each step's "
            "patients."
        )
    if spec.objective == "pretraining":
        return
    if data.labelled_patients:
        yield f"Only {data.labelled_patients:,} random training patients kept their labels."
    yield "Samples without a label contributed no supervised loss."
    if weights := run.config.train.class_weights:
        yield f"The loss had the class weights: {weights}."
    elif task.target.is_categorical:
        yield "Classes were not weighted."


def _describe_training(run: DescribedRun) -> Iterator[str]:
    """Yield sentences on the optimizer and the regularization."""
    config, train, spec = run.config, run.config.train, run.model_info.spec
    epochs = train.compute_total_steps(steps_per_epoch=1)
    count, unit = (train.steps, "step") if train.steps else (epochs, "epoch")
    length = f"{count:,} {unit}{'s' * (count > 1)}"
    yield (
        f"Training was scheduled for {length}, with {train.batch_size} patients per step, "
        f"{OPTIMIZER_TITLES[train.optimizer]}, a peak learning rate of {train.lr:g} (times "
        f"{train.backbone_lr_scale:g} for trainable backbones), weight decay {train.weight_decay:g}"
        f", linear warm-up over {train.warmup:.0%} of the steps, cosine decay and seed "
        f"{config.seed}."
    )
    optional_settings = {
        "layer-wise learning rate decay": train.layer_decay if train.layer_decay < 1 else None,
        "weight decay of the heads": train.head_weight_decay,
        "gradient norm limit": train.clip,
        "moving average of the weights with decay": train.ema,
    }
    if settings := [f"{name} {value:g}" for name, value in optional_settings.items() if value]:
        yield f"Further settings were: {join_names(settings)}."
    augmentations = [
        "horizontal flips"
        if name == "flip"
        else f"{name} (up to {value:g}{'°' * (name == 'rotate')})"
        for name, value in config.augment
        if value
    ]
    if spec.has_images and not spec.input_feature_width:
        yield f"Random augmentation: {join_names(augmentations) or 'none'}."


def _describe_selection(run: DescribedRun, task: Task) -> Iterator[str]:
    """Yield sentences on the choice of the weights, and on their calibration."""
    model_info, validation = run.model_info, run.config.validation
    yield from _describe_tuning(run.run_directory)
    if model_info.score:
        metric = task.format_metric_name(validation.metric or task.metric_names[0])
        yield f"The weights of step {model_info.step:,} were selected by validation {metric}."
    else:
        yield f"The final weights, from step {model_info.step:,}, were used."
    if model_info.calibration and task.is_calibrated:
        intercepts = " and intercepts" * bool(model_info.calibration.intercepts)
        yield (
            f"The outputs were calibrated on the validation split, with a temperature "
            f"({model_info.calibration.temperature:.3g}){intercepts}."
        )


def _describe_tuning(run_directory: RunDirectory) -> Iterator[str]:
    """Yield a sentence on the grid, if the run is one of the `trials/` of a finished sweep."""
    parent_directory = run_directory.path.resolve().parent
    results_path = parent_directory.parent / "sweep.json"
    if parent_directory.name == "trials" and results_path.is_file():
        grid = json.loads(results_path.read_bytes())["grid"]
        axes = join_names([f"{key} {format_setting(values)}" for key, values in grid.items()])
        yield f"The run is a trial of a grid search on the validation split, over {axes}."


def _describe_statistics(
    runs: Sequence[DescribedRun], task: Task, results: dict[str, Any]
) -> Iterator[str]:
    """Yield sentences on the thresholds, the intervals and the baseline."""
    if results["operating_points"]:
        sensitivity = runs[0].config.validation.sensitivity
        goal = (
            f"reach a sensitivity of {sensitivity:g}" if sensitivity else "maximize Youden's index"
        )
        patients = "validation patients that all members share" if runs[1:] else "validation split"
        yield f"Thresholds were selected on the {patients}, to {goal}."
    if not results["is_training_cohort"] and runs[0].model_info.spec.objective != "pretraining":
        yield "The model, its calibration and its thresholds were not updated on the scored cohort."
    yield (
        f"95% confidence intervals are percentiles of {RESAMPLE_COUNT:,} bootstrap resamples of "
        "the patients. They leave out the variation between training runs, and are not adjusted "
        "for multiple comparisons."
    )
    if results["calibration"]:
        yield (
            "The calibration intercept (with the slope fixed at 1) and slope come from regressing "
            "the labels on the predictions, with standard errors clustered by patient."
        )
    if task.target.is_survival and len(results["calibration"]) == 1:
        (output_name,) = results["calibration"]
        horizon = format_survival_horizon(output_name, runs[0].model_info.spec)
        yield (
            f"The label of those regressions is the event within {horizon}, with inverse "
            "probability of censoring weights."
        )
    if baseline := results["baseline"]:
        yield (
            f"The baseline is a linear model of {join_names(baseline['columns'])} with a ridge "
            "penalty, fitted on the training split with the task's loss. Missing numbers were "
            "replaced by the training median, with an indicator."
        )


def _describe_software(runs: Sequence[DescribedRun]) -> str:
    """Return the versions that trained the runs, from versions.jsonl, and those that score them."""
    paths = [run.run_directory.versions_path for run in runs]
    lines = [line for path in paths if path.is_file() for line in path.read_bytes().splitlines()]
    # A job that was killed while it appended a record leaves an incomplete line.
    records = [json.loads(line) for line in lines if line.count(b"{") == line.count(b"}") == 1]
    evaluation_record = {"trajdist": __version__, "python": platform.python_version()}
    evaluation_record |= {name: version(name) for name in ("torch", "numpy", "scipy")}
    training = f"Training used {_format_versions(records)}."
    if not records:
        training = "The versions that were used in training are not recorded."
    return f"{training} Evaluation used {_format_versions([evaluation_record])}."


def _format_versions(records: list[dict[str, Any]]) -> str:
    versions: dict[str, dict[str, None]] = {}
    for record in records:
        for name in (name for name in record if name != "step" and record[name]):
            versions.setdefault(SOFTWARE_TITLES.get(name, name), {})[str(record[name])] = None
    return join_names([f"{name} {' or '.join(values)}" for name, values in versions.items()])
