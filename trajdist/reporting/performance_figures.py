"""The figures of an evaluation report: discrimination, calibration, decisions and the flow."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from trajdist.metrics.calibration import sweep_thresholds
from trajdist.metrics.characteristics import FlowStage
from trajdist.reporting.figures import (
    MAX_COLOR_COUNT,
    MUTED_COLOR,
    PAGE_WIDTH_INCHES,
    shorten_label,
    use_plot_style,
)
from trajdist.tasks.base import BinaryProblem

MAX_CURVE_COUNT = 2 * MAX_COLOR_COUNT  # each colour is used for a solid and a dashed line
PANELS_PER_ROW = 4
FLOW_LINE_INCHES = 0.17
DECISION_CURVE_STYLES: dict[str, dict[str, Any]] = {
    "Model": {"color": "C0"},
    "Baseline": {"color": "C1", "linestyle": "--"},
    "Treat all": {"color": MUTED_COLOR},
    "Treat none": {"color": "black", "linestyle": ":", "linewidth": 1},
}


@use_plot_style()
def plot_discrimination(problems: dict[str, BinaryProblem], thresholds: dict[str, float]) -> Figure:
    """Plot the ROC and precision-recall curves of binary problems.

    Args:
        problems: The problems by name. Each must have both positive and negative labels.
        thresholds: The probability threshold to mark for each problem that has one.
    """
    legend_row_count = math.ceil(len(problems) / PANELS_PER_ROW) * (len(problems) > 1)
    figure = Figure(figsize=(8, 3.9 + 0.2 * legend_row_count), layout="constrained")
    roc_axes, precision_axes = figure.subplots(1, 2)
    for index, (name, problem) in enumerate(problems.items()):
        color = f"C{index % MAX_COLOR_COUNT}"
        style: dict[str, Any] = {"color": color, "linewidth": 1.1}
        style["linestyle"] = "-" if index < MAX_COLOR_COUNT else "--"
        cutoffs, true_positives, false_positives = sweep_thresholds(problem)
        recall = true_positives / true_positives[-1]
        precision = true_positives / (true_positives + false_positives)
        false_positive_rate = false_positives / false_positives[-1]
        # The leading space keeps matplotlib from hiding a label that starts with an underscore.
        label = f" {shorten_label(name)}"
        roc_axes.plot(np.r_[0, false_positive_rate], np.r_[0, recall], label=label, **style)
        is_step = np.diff(recall, prepend=0) > 0
        precision_steps = (
            np.r_[0, recall[is_step]],
            np.r_[precision[is_step][0], precision[is_step]],
        )
        precision_axes.step(*precision_steps, where="pre", **style)
        for point in np.flatnonzero(cutoffs >= thresholds.get(name, np.inf))[-1:]:
            roc_axes.plot(false_positive_rate[point], recall[point], "o", color=color)
            precision_axes.plot(recall[point], precision[point], "o", color=color)
    sensitivity_label = "Sensitivity (fraction of positives)"
    roc_axes.set(title="ROC", ylabel=sensitivity_label)
    roc_axes.set(xlabel="1 − specificity (fraction of negatives)")
    roc_axes.plot([0, 1], [0, 1], ":", color=MUTED_COLOR)
    precision_axes.set(title="Precision–recall", xlabel=sensitivity_label)
    precision_axes.set(ylabel="Precision (fraction of predicted positives)")
    for axes in (roc_axes, precision_axes):
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if legend_row_count:
        figure.legend(loc="outside lower center", ncols=PANELS_PER_ROW, frameon=False)
    return figure


@use_plot_style()
def plot_calibration_curves(curves: dict[str, pd.DataFrame]) -> Figure:
    """Plot the `observed` against the `predicted` risk, with a panel for each of `curves`."""
    figure, panels = _create_panels(
        list(curves), "Predicted risk (probability, mean of a bin)", "Observed risk (probability)"
    )
    for axes, curve in zip(panels, curves.values(), strict=True):
        limit = min(1.1 * curve[["predicted", "observed"]].to_numpy().max(), 1)
        axes.plot([0, limit], [0, limit], ":", color=MUTED_COLOR)
        axes.plot(curve["predicted"], curve["observed"], ".-")
    return figure


@use_plot_style()
def plot_decision_curves(curves: dict[str, pd.DataFrame], sample_name: str) -> Figure:
    """Plot net benefits, with a panel for each of `curves`.

    Args:
        curves: Tables that are indexed by threshold, with columns from `DECISION_CURVE_STYLES`.
        sample_name: The plural noun for what was scored, such as "images".
    """
    y_label = f"Net benefit (true positives per 100 {sample_name})"
    figure, panels = _create_panels(list(curves), "Threshold (probability)", y_label)
    for axes, curve in zip(panels, curves.values(), strict=True):
        for name, benefits in curve.items():
            axes.plot(100 * benefits, label=name, **DECISION_CURVE_STYLES[str(name)])
        max_benefit = curve.to_numpy().max()
        # For a rare finding, every curve is zero or negative at all but the lowest thresholds.
        useful_thresholds = curve.index[curve.max(axis=1) >= max_benefit / 50]
        if max_benefit > 0:
            axes.set(xlim=(0, min(1.5 * useful_thresholds[-1], 1)))
            axes.set(ylim=(-25 * max_benefit, 110 * max_benefit))
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="upper center", ncols=4, frameon=False)
    return figure


@use_plot_style()
def plot_regression_agreement(
    labels: NDArray[Any], predictions: NDArray[Any], label_name: str
) -> Figure:
    """Plot `labels` against `predictions`, with the identity line."""
    figure = Figure(figsize=(4.4, 4), layout="constrained")
    axes = figure.subplots()
    # Vector markers would store each patient's exact label.
    axes.scatter(predictions, labels, s=8, alpha=0.5, linewidths=0, rasterized=True)
    axes.axline((labels.mean(), labels.mean()), slope=1, linestyle=":", color=MUTED_COLOR)
    unit = f"units of {shorten_label(label_name)}"
    axes.set(xlabel=f"Predicted ({unit})", ylabel=f"Observed ({unit})")
    return figure


@use_plot_style()
def plot_participant_flow(stages: Sequence[FlowStage]) -> Figure:
    """Draw a box for each stage, and beside each arrow the changes that lead to the next one."""
    gap_heights = [(len(stage["changes"]) + 2.5) * FLOW_LINE_INCHES for stage in stages[1:]]
    box_height = 2 * FLOW_LINE_INCHES
    height = sum(gap_heights) + len(stages) * box_height
    figure = Figure(figsize=(7.5, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 7.5), ylim=(height, 0))
    axes.set_axis_off()
    box = {"boxstyle": "square,pad=0.5", "facecolor": "white", "linewidth": 0.8}
    arrow = {"arrowstyle": "-|>", "color": "black", "linewidth": 0.8}
    x, y = 1.9, box_height / 2
    for stage, gap_height in zip(stages, [0, *gap_heights], strict=True):
        if gap_height:
            start, middle = y + box_height / 2 - 0.07, y + (box_height + gap_height) / 2
            y += box_height + gap_height
            axes.annotate("", (x, y - box_height / 2 + 0.03), (x, start), arrowprops=arrow)
            if lines := [f"{count:+,} {reason}" for reason, count in stage["changes"].items()]:
                axes.plot([x, x + 1.6], [middle, middle], color="black", linewidth=0.8)
                text = "\n".join(lines).replace("\n-", "\n−").replace("-", "−", lines[0][0] == "-")
                axes.text(x + 1.6, middle, text, va="center", bbox=box)
        text = f"{stage['count']:,} {stage['name']}"
        if "patients" in stage:
            text += f", of {stage['patients']:,} patients"
        axes.text(x, y, text, ha="center", va="center", bbox=box | {"facecolor": "#eef2f6"})
    return figure


def _create_panels(titles: list[str], x_label: str, y_label: str) -> tuple[Figure, list[Axes]]:
    """Return a figure with a panel for each of `titles`, which share the axes' labels."""
    row_count = math.ceil(len(titles) / PANELS_PER_ROW)
    column_count = math.ceil(len(titles) / row_count)
    width = min(2.4 + 2.6 * column_count, PAGE_WIDTH_INCHES)
    height = max(2.1 * row_count + 0.8, 3.9)
    # The margins are fixed, in inches, because a constrained layout of many panels takes seconds.
    figure = Figure(figsize=(width, height))
    margins = {"left": 0.85 / width, "right": 1 - 0.15 / width, "wspace": 0.25}
    margins |= {"bottom": 0.6 / height, "top": 1 - 0.6 / height, "hspace": 0.45}
    grid = figure.add_gridspec(row_count, column_count, **margins)
    panels = [
        figure.add_subplot(grid[index], title=shorten_label(title))
        for index, title in enumerate(titles)
    ]
    figure.supxlabel(x_label, fontsize="medium", y=0.08 / height)
    figure.supylabel(y_label, fontsize="medium", x=0.08 / width)
    return figure, panels
