"""Report sections that show individual patients: attention, timelines and heat maps."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from trajdist.cohort.index import IntArray
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import Labels
from trajdist.data.bags import find_visit_rows
from trajdist.errors import TrajdistError
from trajdist.inference.saliency import compute_heat_maps
from trajdist.metrics.populations import Population
from trajdist.metrics.predictions import EvaluationOutput, ImageAttention
from trajdist.models.branches import JointModel
from trajdist.objectives.base import AnyObjective
from trajdist.reporting.galleries import (
    ATTENTION_IMAGE_COUNT,
    MAX_IMAGES_PER_ROW,
    Timeline,
    VisitAttention,
    plot_heat_map_gallery,
    plot_timelines,
    plot_visit_attention,
)
from trajdist.reporting.html import ReportSection
from trajdist.tasks.base import Task, TaskOutputs

MAX_TIMELINE_COUNT = 4
MAX_ATTENTION_VISIT_COUNT = 4
MAX_CAPTION_LENGTH = 22


def build_attention_section(
    cohort: Cohort, task: Task, evaluation_output: EvaluationOutput, population: Population
) -> Iterator[ReportSection]:
    """Yield a section with the attention within example visits, if the model pools visits."""
    attention = evaluation_output.image_attention
    if attention is None or len(population.rows) == 0:
        return
    has_pixels = not cohort.header.feature_width
    image_name = "image" if has_pixels else "tile"
    if cohort.slice_positions is not None:
        image_name = "slice"
    indices = _select_across_predictions(population, MAX_ATTENTION_VISIT_COUNT)
    visits = []
    for index, label in zip(indices, _format_labels(task, population.labels[indices]), strict=True):
        rows, weights = _get_visit_attention(cohort, attention, population.rows[index])
        ranking = np.argsort(-weights, kind="stable")[: len(rows) * has_pixels]
        shown = np.delete(ranking, np.s_[ATTENTION_IMAGE_COUNT - 1 : -1])
        captions = [f"{image_name} {number}, {100 * weights[number]:.3g}%" for number in shown]
        images = [cohort.read_images(row[None])[0] for row in rows[shown]]
        title = f"label {label[:60]}; {_format_prediction(task, population.outputs[index])}"
        visits.append(VisitAttention(title, weights, images, captions))
    text = (
        f"The weight of each {image_name} in its visit's prediction, for visits across the range "
        "of predictions. The dashed line marks equal weights."
    )
    if has_pixels:
        text += (
            f" Up to {ATTENTION_IMAGE_COUNT - 1} {image_name}s with the highest weights are shown, "
            "and then the one with the lowest."
        )
    yield ReportSection("Attention", text, plot_visit_attention(visits, image_name))


def build_timeline_section(
    cohort: Cohort,
    task: Task,
    evaluation_output: EvaluationOutput,
    populations: dict[str, Population],
) -> Iterator[ReportSection]:
    """Yield a section with example histories, if there are attention weights and pixels."""
    if not evaluation_output.attention_weights or cohort.header.feature_width:
        return
    timelines = [
        _build_timeline(cohort, task, evaluation_output, populations, sample_index)
        for sample_index in _select_timeline_samples(task, evaluation_output)
    ]
    text = (
        f"Up to {MAX_IMAGES_PER_ROW} most recent visits of some of the longest histories. "
        "Each bar is the visit's attention weight."
    )
    if evaluation_output.image_attention:
        text += (
            " A visit is shown by its image with the highest weight. The caption gives the "
            "prediction from that visit alone."
        )
    elif "all" in populations:
        text += " The caption gives the prediction from that image alone."
    yield ReportSection("Timelines", text, plot_timelines(timelines))


def build_heat_map_section(
    cohort: Cohort, objective: AnyObjective, population: Population
) -> Iterator[ReportSection]:
    """Yield a section with heat maps, if the model predicts from the pixels of one image.

    It shows up to `MAX_IMAGES_PER_ROW` images. If the backbone does not support heat maps, the
    section has only the reason. The snapshot branch is left in eval mode.
    """
    model, task = objective.model, objective.task
    if not isinstance(model, JointModel) or len(population.rows) == 0:
        return
    if model.spec.pools_visits or model.spec.reads_features:
        return
    indices = _select_across_predictions(population, MAX_IMAGES_PER_ROW)
    images = [cohort.read_images(row[None])[0] for row in population.rows[indices]]
    try:
        heat_maps = compute_heat_maps(model.snapshot.eval(), model.spec, task, images)
    except TrajdistError as error:
        yield ReportSection("Heat maps", f"Heat maps are not available: {error}.")
        return
    labels = _format_labels(task, population.labels[indices])
    captions = [
        f"label {label[: MAX_CAPTION_LENGTH - 6]}\n{_format_prediction(task, outputs)}"
        for label, outputs in zip(labels, population.outputs[indices], strict=True)
    ]
    text = (
        "Gradient-based attribution for images across the range of predictions. Each heat map is "
        "scaled to its own maximum, so even a confident negative has highlighted regions."
    )
    figure = plot_heat_map_gallery(list(zip(images, heat_maps, strict=True)), captions)
    yield ReportSection("Heat maps", text, figure)


def _select_across_predictions(population: Population, max_count: int) -> IntArray:
    """Return indices that are evenly spaced in the descending ranking by the middle output."""
    row_count = len(population.rows)
    positions = np.linspace(0, row_count - 1, min(max_count, row_count))
    # Of two classes, the middle output is the positive class.
    scores = population.outputs[:, population.outputs.shape[1] // 2]
    return np.argsort(-scores, kind="stable")[positions.round().astype(int)]


def _get_visit_attention(cohort: Cohort, attention: ImageAttention, row: int) -> ImageAttention:
    """Return the rows of the visit that contains `row`, and their weights."""
    rows = find_visit_rows(cohort, row)
    return ImageAttention(rows, attention.weights[np.searchsorted(attention.rows, rows)])


def _select_timeline_samples(task: Task, evaluation_output: EvaluationOutput) -> list[int]:
    """Return the indices of up to `MAX_TIMELINE_COUNT` of the longest trajectory samples.

    The selection alternates between the labels.
    """
    samples = evaluation_output.trajectory_samples
    table = pd.DataFrame({"label": task.target.format_labels(samples.labels), "row": samples.rows})
    table["visit_count"] = [
        min(len(weights), MAX_IMAGES_PER_ROW) for weights in evaluation_output.attention_weights
    ]
    table = table.sort_values(["visit_count", "row"], ascending=[False, True])
    positions_within_label = table.groupby("label").cumcount().sort_values(kind="stable")
    return list(positions_within_label.index[:MAX_TIMELINE_COUNT])


def _build_timeline(
    cohort: Cohort,
    task: Task,
    evaluation_output: EvaluationOutput,
    populations: dict[str, Population],
    sample_index: int,
) -> Timeline:
    """Build the timeline of the last `MAX_IMAGES_PER_ROW` visits of one trajectory sample.

    Each visit has its first or most attended image, and a caption with its time, its attention
    weight and any snapshot prediction. `sample_index` indexes the output's `trajectory_samples`.
    """
    samples = evaluation_output.trajectory_samples
    last_row = samples.rows[sample_index]
    weights = evaluation_output.attention_weights[sample_index][-MAX_IMAGES_PER_ROW:]
    patient_index = cohort.patient_indices[last_row]
    first_row = cohort.patient_row_offsets[patient_index]
    rows = np.arange(first_row, last_row + 1)
    rows = rows[cohort.series_indices[rows] == cohort.series_indices[last_row]]
    _, visit_starts = np.unique(cohort.visit_indices[rows], return_index=True)
    rows = rows[visit_starts][-len(weights) :]
    time_unit = "day" if cohort.schema.times_are_days else "time"
    captions = [
        f"{time_unit} {time:.4g}, {weight:.0%}"
        for time, weight in zip(cohort.times[rows], weights, strict=True)
    ]
    if snapshots := populations.get("all"):
        snapshot_outputs = snapshots.outputs[np.searchsorted(snapshots.rows, rows)]
        captions = [
            f"{caption}\n{_format_prediction(task, outputs)}"
            for caption, outputs in zip(captions, snapshot_outputs, strict=True)
        ]
    trajectories = populations["trajectory"]
    trajectory_outputs = trajectories.outputs[np.searchsorted(trajectories.rows, last_row)]
    (label,) = _format_labels(task, samples.labels[[sample_index]])
    title = f"label {label[:60]}; from the history, {_format_prediction(task, trajectory_outputs)}"
    if attention := evaluation_output.image_attention:
        visits = [_get_visit_attention(cohort, attention, row) for row in rows]
        rows = np.array([visit.rows[visit.weights.argmax()] for visit in visits])
    return Timeline(title, cohort.read_images(rows), captions, weights.tolist())


def _format_labels(task: Task, labels: Labels) -> list[str]:
    """Format each label, with its follow-up time for a survival task."""
    names = task.target.format_labels(labels)
    if not task.target.is_survival:
        return names
    return [
        f"{name} at {time:.3g}".removesuffix(" at nan")
        for name, time in zip(names, labels[:, 1], strict=True)
    ]


def _format_prediction(task: Task, outputs: TaskOutputs) -> str:
    """Format one of a sample's `outputs` for a caption.

    It is the last output for a scalar task, the middle one for survival, and otherwise the highest.
    """
    if task.has_scalar_output:
        index = len(outputs) - 1
    elif task.target.is_survival:
        index = len(outputs) // 2
    else:
        index = int(outputs.argmax())
    name = task.output_names[index]
    if task.has_scalar_output and name == task.target.positive_class:
        return f"probability {outputs[index]:.2f}"
    return f"{name[: MAX_CAPTION_LENGTH - 6]} {outputs[index]:.3g}"
