"""The Markdown model card of an export. It contains no patient identifiers and no local paths."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from trajdist.artifacts.overlap import get_overlap_notes
from trajdist.artifacts.weights import ModelInfo, read_model_info
from trajdist.cohort.target import describe_horizon, describe_prediction
from trajdist.inference.stored_evaluations import find_evaluations
from trajdist.metrics.populations import SNAPSHOT_POPULATION_TITLES, VISIT_POPULATION_TITLES
from trajdist.metrics.summary import (
    build_metrics_table,
    build_operating_point_table,
    describe_cohorts,
)
from trajdist.models.spec import Calibration, ModelSpec
from trajdist.tasks import build_task
from trajdist.tasks.base import Task
from trajdist.tasks.disclosure import MIN_PATIENTS_PER_VALUE

INTENDED_USE = (
    "For research only. This model is not a medical device, and must not be used for clinical "
    "decisions. It may fail on devices, sites and populations that differ from its training data, "
    "so validate it on your own data first."
)
ENSEMBLE_OUTPUT_NOTE = (
    "It is the mean of the members' outputs, each after its own calibration. The mean is not "
    "calibrated again. A threshold is given only where the members shared enough validation "
    "patients to choose one."
)
DEPTH_MAPPING_DESCRIPTIONS = {
    "value_range": "white is the maximum of the declared bit depth if that is below 16, and "
    "otherwise the image's highest value, excluding outliers.",
    "bit_depth": "white is the maximum of the declared bit depth if that is below 16, and "
    "otherwise the maximum of the smallest of 8, 10, 12, 14 and 16 bits that can hold the image.",
}
SLICE_LAYOUT_DESCRIPTIONS = {
    "axial": "from the feet to the head, with the front at the top and the patient's right on the "
    "left.",
    "coronal": "from the front to the back, with the head at the top and the patient's right on "
    "the left.",
    "sagittal": "from the patient's right to the left, with the head at the top and the front on "
    "the left.",
}


def render_model_card(
    weights_paths: Path | Sequence[Path],
    onnx_file_name: str,
    parity_error: float,
    data_file_name: str | None = None,
    ensemble_thresholds: dict[str, float] | None = None,
) -> str:
    """Return the Markdown model card of an export.

    Args:
        weights_paths: The exported weights, or those of each member of an ensemble. The card
            includes the evaluations of exactly these weights in their runs.
        onnx_file_name: The name of the ONNX file, which is the card's title.
        parity_error: The measured difference between onnxruntime and PyTorch.
        data_file_name: The name of the external weights file, if the export has one.
        ensemble_thresholds: The thresholds of an ensemble. A single model stores its own.
    """
    paths = [weights_paths] if isinstance(weights_paths, Path) else weights_paths
    members = list(map(read_model_info, paths))
    spec, task = members[0].spec, build_task(members[0].spec)
    thresholds = ensemble_thresholds or {}
    if len(members) == 1:
        thresholds = (members[0].calibration or Calibration()).thresholds
    metrics_paragraphs = [
        paragraph
        for directory_name, results in find_evaluations(paths)
        for paragraph in _render_evaluation(
            f"eval/{_escape_markdown(directory_name)}", results, spec, task
        )
    ]
    paragraphs = [
        f"# {_escape_markdown(onnx_file_name)}",
        *_render_summary(members, task, data_file_name),
        "## Intended use",
        INTENDED_USE,
        "## Input and output",
        *_render_interface_section(members, task, thresholds, parity_error),
        "## Data",
        *(
            _render_members(members, task)
            if len(members) > 1
            else [_render_data_section(members[0])]
        ),
        "## Metrics",
        *(metrics_paragraphs or ["These weights have not been evaluated."]),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _render_summary(
    members: list[ModelInfo], task: Task, data_file_name: str | None
) -> Iterator[str]:
    """Yield the opening paragraphs."""
    spec = members[0].spec
    unit = "all images of one visit" if spec.pools_visits else "one image"
    description = (
        f"A {_describe_network(spec)} that predicts from {unit}. "
        f"trajdist trained it for {members[0].step} steps"
    )
    if len(members) > 1:
        description = (
            f"An ensemble of {len(members)} models that predicts from {unit}. trajdist trained "
            "each member"
        )
    yield (
        f"{description}, jointly with a model of patient histories. Its task is "
        f"{_escape_markdown(task.target)}."
    )
    label_name = next(filter(None, (member.spec.predicted_name for member in members)), None)
    sentences = describe_prediction(label_name, task.target.positive_class)
    for sentence in sentences + describe_horizon(spec.horizon, spec.times_are_days):
        yield _escape_markdown(sentence)
    if spec.custom_task:
        yield (
            f"Its loss and outputs are those of the task {_escape_markdown(spec.custom_task)}. "
            "The ONNX file needs no plugin."
        )
    if data_file_name:
        yield (
            f"The weights are in {_escape_markdown(data_file_name)}, which must be in the same "
            "directory as the ONNX file."
        )


def _describe_network(spec: ModelSpec) -> str:
    if spec.input_feature_width:
        return "model of precomputed features"
    return _escape_markdown(spec.snapshot.backbone)


def _render_interface_section(
    members: list[ModelInfo], task: Task, thresholds: dict[str, float], parity_error: float
) -> Iterator[str]:
    """Yield the paragraphs about preprocessing, outputs and thresholds."""
    spec = members[0].spec
    yield from _render_input_paragraphs(spec)
    calibration_note = _describe_calibration(members[0], task)
    if len(members) > 1:
        calibration_note = ENSEMBLE_OUTPUT_NOTE
    elif members[0].calibration and task.is_calibrated:
        calibration_note += (
            " A threshold is given only where that split had enough patients to choose one."
        )
    shape = f"[{1 if spec.pools_visits else 'n'}, {len(task.output_names)}]"
    yield (
        f"`outputs` is float32, {shape}. {calibration_note} On synthetic "
        f"images, onnxruntime and PyTorch differed by at most {parity_error:.1e}."
    )
    if spec.pools_visits:
        yield (
            "One call scores one visit, with any number n of images. `attention` is float32, [n]: "
            "the weight of each image in the prediction. The weights sum to 1."
        )
    cells = [f"{thresholds[name]:.4g}" if name in thresholds else "" for name in task.output_names]
    yield _format_markdown_table(pd.DataFrame({"name": task.output_names, "threshold": cells}))
    for name, threshold in thresholds.items():
        if name not in task.output_names:  # a plugin's task can derive a probability from outputs
            yield f"The probability threshold for {_escape_markdown(name)} is {threshold:.4g}."


def _render_input_paragraphs(spec: ModelSpec) -> Iterator[str]:
    """Yield the paragraphs about the graph's inputs, and the preprocessing that they need."""
    if spec.input_feature_width:
        yield (
            f"`features` is float32, [n, {spec.input_feature_width}], with a row for each tile. "
            "Compute them with the feature extractor and the tiling of the training data."
        )
        return
    rule, size = spec.preprocessing, spec.stored_size
    if steps := rule.describe_steps():
        yield "The ONNX file does not include these steps, which must precede the resizing:"
        yield "\n".join(f"- {_escape_markdown(step)}" for step in steps)
    yield (
        f"`images` is uint8, [n, 3, {size}, {size}]. Resize each image to fit that size, keeping "
        "its aspect ratio, and centre it on a black background. Repeat a grayscale image in all "
        "three channels. `trajdist.load(RUN).prepare(files)` does this, and also reads DICOM. "
        "The model includes input normalization."
    )
    if rule.volume:
        yield f"Slices are ordered {SLICE_LAYOUT_DESCRIPTIONS[rule.volume]}"
    if spec.has_slice_positions:
        yield "`positions` is float32, [n]: (i + 0.5) / k for slice i of a volume's k slices."
    if rule.volume and not rule.window:
        yield (
            "All slices of a volume share one intensity mapping. Black is zero or the volume's "
            "lowest value if that is negative, and white is its highest value, excluding outliers."
        )
    elif not rule.window:
        yield (
            "Images of more than 8 bits that have no window are converted with the depth mapping "
            f"`{spec.depth_mapping}`: {DEPTH_MAPPING_DESCRIPTIONS[spec.depth_mapping]}"
        )


def _describe_calibration(model_info: ModelInfo, task: Task) -> str:
    if not (task.is_calibrated and (calibration := model_info.calibration)):
        return "The outputs are not calibrated."
    text = "The outputs are calibrated on the validation split: logits are divided by "
    text += f"{calibration.temperature:.3g}"
    if calibration.intercepts:
        intercepts = ", ".join(f"{intercept:.3g}" for intercept in calibration.intercepts)
        text += f", and then shifted by the intercepts ({intercepts})"
    return f"{text}."


def _render_members(members: list[ModelInfo], task: Task) -> Iterator[str]:
    """Yield the network, the calibration and the data counts of each member of an ensemble."""
    for number, member in enumerate(members, 1):
        spec = member.spec
        input_size = "" if spec.input_feature_width else f" at {spec.image_size} px"
        yield (
            f"Member {number} is a {_describe_network(spec)}{input_size}, trained for "
            f"{member.step} steps. {_describe_calibration(member, task)}"
        )
        yield _render_data_section(member)
    yield "Members may share patients, so their counts must not be added."


def _render_data_section(model_info: ModelInfo) -> str:
    """Return a table of the counts in `model_info.data`, or a sentence if it has none."""
    if not model_info.data:
        return "The model does not record how many patients it was trained on."
    return _format_markdown_table(pd.DataFrame(model_info.data).T)


def _render_evaluation(
    directory_name: str, results: dict[str, Any], spec: ModelSpec, task: Task
) -> Iterator[str]:
    """Yield the paragraphs for `results`, the contents of one metrics.json.

    Below `MIN_PATIENTS_PER_VALUE` labelled patients, yield only a notice that they are omitted.
    """
    counts = results.get("counts", {}).get("all")  # a stored file may have only the basic keys
    if (counts or results)["patients"] < MIN_PATIENTS_PER_VALUE:
        yield (
            f"The results in {directory_name} are omitted, because they describe fewer than "
            f"{MIN_PATIENTS_PER_VALUE} patients."
        )
        return
    description = f"The {results['split']} split has {results['patients']} patients."
    if counts:
        description = f"{describe_cohorts(results)} {counts['patients']} patients have a label."
    summary = (
        f"Results in {directory_name}, with 95% confidence intervals. "
        f"{_escape_markdown(description)} The results show {results['shows']}."
    )
    if results["flatters"]:
        summary += " This split was used for training or validation, so they are optimistic."
    yield summary
    yield from get_overlap_notes(results)
    titles = VISIT_POPULATION_TITLES if spec.pools_visits else SNAPSHOT_POPULATION_TITLES
    yield _format_markdown_table(build_metrics_table(results, titles, task))
    if results["operating_points"]:
        yield _format_markdown_table(build_operating_point_table(results, task))


def _format_markdown_table(table: pd.DataFrame) -> str:
    rows = [["", *table.columns], *table.itertuples()]
    lines = [f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def _escape_markdown(value: object) -> str:
    """Return `value` as one line of text, with its Markdown special characters escaped."""
    return re.sub(r"([\\`*\[\]<>|&~$!]|\b_|_\b)", r"\\\1", " ".join(str(value).split()))
