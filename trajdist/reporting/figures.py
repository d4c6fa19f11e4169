"""The style of all figures, and the plots of embeddings, attention and effects."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

MAX_TRAJECTORY_COUNT = 16
MAX_TICK_LABEL_LENGTH = 32  # a longer list of findings would leave no room for the axes
MAX_COLOR_COUNT = 10
PAGE_WIDTH_INCHES = 9.6
MUTED_COLOR = "#9aa4af"

# Returns a decorator. With `text.parse_math`, a label with two $ would be parsed as a formula.
use_plot_style = partial(
    matplotlib.rc_context,
    {
        "text.parse_math": False,
        "font.size": 9,
        "svg.fonttype": "none",  # text stays editable
        "svg.hashsalt": "trajdist",  # equal figures give equal files
        "axes.spines.top": False,
        "axes.spines.right": False,
    },
)


@use_plot_style()
def plot_attention_weights(
    attention_weights: Sequence[NDArray[np.float32]], labels: Sequence[str]
) -> Figure:
    """Plot the pooling weight of each visit, with one row for each trajectory.

    Only the `MAX_TRAJECTORY_COUNT` longest trajectories are plotted.

    Args:
        attention_weights: One array [visits] for each trajectory.
        labels: The formatted label of each trajectory.
    """
    visit_counts = [len(weights) for weights in attention_weights]
    longest_first = sorted(range(len(visit_counts)), key=lambda index: -visit_counts[index])
    indices = longest_first[:MAX_TRAJECTORY_COUNT]
    padded_weights = np.full((len(indices), max(visit_counts)), np.nan)
    for row, index in zip(padded_weights, indices, strict=True):
        row[: visit_counts[index]] = attention_weights[index]
    figure = Figure(figsize=(4.5, 1.5 + 0.18 * len(indices)), layout="constrained")
    axes = figure.subplots()
    extent = (0.5, padded_weights.shape[1] + 0.5, len(indices) - 0.5, -0.5)
    image = axes.imshow(padded_weights, "viridis", aspect="auto", vmin=0, extent=extent)
    axes.set(xlabel="visit", ylabel="trajectory's label", title="Attention over visits")
    axes.set_yticks(range(len(indices)), [shorten_label(labels[index]) for index in indices])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(image, label="weight")
    return figure


def shorten_label(label: str) -> str:
    """Cut `label` to `MAX_TICK_LABEL_LENGTH` characters, and mark the cut with an ellipsis."""
    is_short = len(label) <= MAX_TICK_LABEL_LENGTH
    return label if is_short else label[: MAX_TICK_LABEL_LENGTH - 1] + "…"


@use_plot_style()
def plot_embeddings(table: pd.DataFrame) -> Figure:
    """Plot the result of `build_embedding_table`. The least frequent groups share one colour."""
    frequent_names = sorted(table["group"].value_counts().index[: MAX_COLOR_COUNT - 1])
    group_names = table["group"].where(table["group"].isin(frequent_names), "other")
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    styles: list[dict[str, Any]] = [
        {"s": 10, "alpha": 0.45, "linewidths": 0},
        {"s": 30, "marker": "^", "edgecolors": "white", "linewidths": 0.5},
    ]
    for branch, style in zip(table["branch"].unique(), styles, strict=True):
        for color_index, name in enumerate([*frequent_names, "other"]):
            points = table[(table["branch"] == branch) & (group_names == name)]
            if len(points):
                style |= {"color": f"C{color_index}", "label": f"{branch}, {name[:30]}"}
                axes.scatter(points["component_1"], points["component_2"], rasterized=True, **style)
    axes.set(xlabel="First principal component (no unit)")
    axes.set(ylabel="Second principal component (no unit)")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


@use_plot_style()
def plot_label_curves(
    labelled_counts: list[float], scores_by_title: dict[str, list[float]], y_label: str
) -> Figure:
    """Plot scores against the number of labelled patients. The first curve is the baseline."""
    figure = Figure(figsize=(PAGE_WIDTH_INCHES, 3.8), layout="constrained")
    axes = figure.subplots()
    for index, (title, scores) in enumerate(scores_by_title.items()):
        color = f"C{index - 1}" if index else MUTED_COLOR
        axes.plot(labelled_counts, scores, "o-", color=color, label=title)
    axes.set(xscale="log", xlabel="labelled patients", ylabel=y_label)
    axes.set_xticks(labelled_counts, [f"{count:,.0f}" for count in labelled_counts])
    axes.minorticks_off()
    axes.legend()
    return figure


@use_plot_style()
def plot_effect_estimates(estimates: dict[str, tuple[Any, ...]], x_label: str) -> Figure:
    """Draw a forest plot.

    Args:
        estimates: For each row's label, the estimate, its lower bound, its upper bound, and whether
            to highlight the row.
        x_label: The label of the horizontal axis.
    """
    figure = Figure(figsize=(PAGE_WIDTH_INCHES, 0.8 + 0.32 * len(estimates)), layout="constrained")
    axes = figure.subplots()
    for row, (value, lower_bound, upper_bound, is_highlighted) in enumerate(estimates.values()):
        color = "C0" if is_highlighted else MUTED_COLOR
        axes.plot([lower_bound, upper_bound], [row, row], color=color, linewidth=2)
        axes.plot(value, row, "s", color=color)
        text = f"{value:+.3f} ({lower_bound:+.3f} to {upper_bound:+.3f})"
        axes.text(1.02, row, text, va="center", transform=axes.get_yaxis_transform())
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(estimates)), list(estimates))
    axes.set(xlabel=x_label, ylim=(len(estimates) - 0.5, -0.5))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return figure
