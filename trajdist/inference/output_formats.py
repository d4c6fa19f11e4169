"""Recognizing the files that each command writes, which a rerun may replace.

Each predicate may raise `ValueError` for a file that it cannot parse.
"""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, UnidentifiedImageError

from trajdist.metrics.tables import LABEL_COLUMNS, append_label_columns
from trajdist.models.spec import ModelSpec
from trajdist.tasks import build_task
from trajdist.tasks.base import Task

HEAT_MAP_METADATA_KEY = "trajdist"
HEAT_MAP_METADATA_VALUE = "heat map"
MAX_HEADER_LENGTH = 100_000
# The output columns of the built-in tasks.
OUTPUT_COLUMN_PATTERN = re.compile(r"prediction|probability(_.+)?|risk_.+", re.DOTALL)
KEY_COLUMNS = ("visit", "patient", "series", "time", "image", "side")
PREDICT_KEY_COLUMNS = (
    ["image"],
    ["image", "side"],
    ["patient", "time"],
    ["patient", "series", "time"],
    ["patient", "image"],
    ["patient", "series", "image"],
    ["patient", "time", "image"],
    ["patient", "series", "time", "image"],
)
ATTENTION_COLUMNS = {*KEY_COLUMNS, "slice", "x", "y", "attention"}
REQUIRED_METRICS_KEYS = {"split", "cohort", "weights", "step"}


def is_predict_table(path: Path, spec: ModelSpec) -> bool:
    """Return whether `path` has the columns of `predict`, and none that a user added.

    The output columns may be those of any built-in task, or of the plugin task of the model `spec`.
    """
    header = [name for name in _read_header(path) if name not in ("heat_map", "image_count")]
    columns = [name for name in header if name not in LABEL_COLUMNS]
    key_columns = [name for name in columns if not OUTPUT_COLUMN_PATTERN.fullmatch(name)]
    if key_columns in PREDICT_KEY_COLUMNS and len(columns) > len(key_columns):
        return True
    if not spec.custom_task:
        return False
    task = build_task(spec)
    example = _build_example_outputs(task)
    if not spec.is_early_warning:
        example = append_label_columns(example, spec.predicted_name, task.target.positive_class)
    return any(_is_same_header(header, [*keys, *example]) for keys in PREDICT_KEY_COLUMNS)


def is_predict_attention_table(path: Path) -> bool:
    """Return whether `path` has the columns of `predict --attention`, and no others."""
    return {"visit", "image", "attention"} <= set(_read_header(path)) <= ATTENTION_COLUMNS


def is_evaluate_table(path: Path, spec: ModelSpec) -> bool:
    """Return whether `path` has the row keys, labels and outputs that `evaluate` writes.

    Those may be the columns of any built-in task, or of the plugin task of the model `spec`.
    """
    header = _read_header(path)
    if header[1:2] == ["series"]:
        del header[1]
    key_columns, columns = header[:3], header[3:]
    if key_columns != ["patient", "time", "image"] or not columns:
        return False
    has_label_column = re.fullmatch(r"label(_.*)?|event", columns[0], re.DOTALL) is not None
    if has_label_column and any(map(OUTPUT_COLUMN_PATTERN.fullmatch, columns)):
        return True
    if not spec.custom_task:
        return False
    task = build_task(spec)
    example_labels = task.build_label_table(np.zeros((1, task.target.label_width), np.float32))
    task_columns = [*example_labels, *_build_example_outputs(task)]
    return _is_same_header(columns[: len(task_columns)], task_columns)


def read_metrics(path: Path) -> dict[str, Any] | None:
    """Return the results that `evaluate` wrote to `path`, or None if it holds none."""
    try:
        results = json.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        return None
    is_valid = isinstance(results, dict) and results.keys() >= REQUIRED_METRICS_KEYS
    return dict(results) if is_valid else None


def is_metrics_file(path: Path) -> bool:
    """Return whether `path` is a metrics.json that `evaluate` wrote."""
    return read_metrics(path) is not None


def is_evaluation_page(path: Path) -> bool:
    """Return whether `path` is a report.html or images.html that `evaluate` wrote."""
    page = path.read_bytes()
    title_match = re.search(rb"<title>(Results on|Images from|External validation on) the ", page)
    return title_match is not None and b"<footer>Made by trajdist." in page


def is_heat_map(path: Path) -> bool:
    """Return whether `path` is a PNG file with the metadata that marks a heat map."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return bool(image.info.get(HEAT_MAP_METADATA_KEY) == HEAT_MAP_METADATA_VALUE)
    except UnidentifiedImageError:
        return False


def _build_example_outputs(task: Task) -> pd.DataFrame:
    """Return the output table for one row of zero logits, which has the task's column names."""
    logits = np.zeros((1, task.logit_count), np.float32)
    return task.build_output_table(task.compute_calibrated_outputs(logits))


def _is_same_header(header: list[str], columns: Sequence[object]) -> bool:
    """Compare names, ignoring the leading apostrophe with which `write_csv` escapes a formula."""
    return [name.lstrip("'") for name in header] == [str(name).lstrip("'") for name in columns]


def _read_header(path: Path) -> list[str]:
    """Return the column names in the first line of the CSV file `path`."""
    with path.open(encoding="utf-8-sig") as file:
        return next(csv.reader([file.readline(MAX_HEADER_LENGTH)]), [])
