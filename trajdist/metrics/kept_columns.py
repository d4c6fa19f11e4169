"""Parsing of the columns that `pack --keep` stored, as numbers or as subgroups."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trajdist.cohort.index import IntArray
from trajdist.tasks.disclosure import (
    MIN_PATIENTS_PER_VALUE,
    generalize_quantile,
    has_min_patient_count,
)

MAX_GROUP_COUNT = 12
QUARTILES = (0.25, 0.5, 0.75)
BLANK_GROUP, OTHER_GROUP = "(blank)", "(other)"


def match_column_names(names: Collection[str], other_names: Collection[str]) -> dict[str, str]:
    """Map each of `names` that has a counterpart in `other_names` to that counterpart.

    Case and separators are ignored, except among names that differ in nothing else, such as `CD4`
    and `CD4-`. Those must match exactly.
    """
    counterparts = _index_unambiguous_names(other_names)
    matches = {name: counterparts.get(key) for key, name in _index_unambiguous_names(names).items()}
    matches |= {name: name for name in names if name in other_names}
    return {name: match for name in names if (match := matches.get(name))}


def _index_unambiguous_names(names: Collection[str]) -> dict[str, str]:
    """Return `names` by their form without case or separators, omitting those that share one."""
    keys = [re.sub(r"[\s_-]+", "", name).casefold() for name in names]
    counts = Counter(keys)
    return {key: name for key, name in zip(keys, names, strict=True) if counts[key] == 1}


def normalize_categories(column: "pd.Series[Any]") -> "pd.Series[Any]":
    """Return the keys by which cells match, without case or a zero fraction: `1.0` matches `1`."""
    return column.str.casefold().str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)


def parse_numbers(column: "pd.Series[Any]") -> "pd.Series[float]":
    """Parse a text column as finite numbers, with NaN for other cells.

    A leading comparison sign, as in `<5`, is ignored, and a comma is read as a decimal point.
    """
    texts = column.str.lstrip("<>≤≥= ").str.replace(",", ".")
    numbers = pd.to_numeric(texts, errors="coerce").astype(float)
    return numbers.where(numbers.abs() < float("inf"))


def parse_numeric_column(column: "pd.Series[Any]") -> "pd.Series[float] | None":
    """Return `parse_numbers` of a numeric column, or None for a categorical one.

    A column is numeric if most of its non-blank cells are numbers, and it has more than
    `MAX_GROUP_COUNT` distinct ones.
    """
    numbers = parse_numbers(column)
    is_numeric = 2 * numbers.count() > (column != "").sum() and numbers.nunique() > MAX_GROUP_COUNT
    return numbers if is_numeric else None


def assign_subgroups(column: "pd.Series[Any]", patient_ids: IntArray) -> "pd.Series[Any]":
    """Return the name of each cell's subgroup, given the patient of each cell in `patient_ids`.

    Numbers are binned by quartile. Otherwise the subgroups are the `MAX_GROUP_COUNT` most frequent
    values, ignoring case, that have at least `MIN_PATIENTS_PER_VALUE` patients. A blank cell has
    the value `BLANK_GROUP`. Unparsable numbers and all remaining values go to `OTHER_GROUP`.
    """
    if (numbers := parse_numeric_column(column)) is not None:
        bin_names = _assign_bins(numbers, patient_ids)
        names: pd.Series[Any] = bin_names.cat.add_categories([OTHER_GROUP, BLANK_GROUP])
        names = names.fillna(OTHER_GROUP).mask(column == "", BLANK_GROUP)
        return names.cat.remove_unused_categories()
    texts = column.groupby(normalize_categories(column)).transform("first").replace("", BLANK_GROUP)
    patient_counts = pd.Series(patient_ids).groupby(texts).nunique().nlargest(MAX_GROUP_COUNT)
    frequent_values = patient_counts.index[patient_counts >= MIN_PATIENTS_PER_VALUE]
    return texts.where(texts.isin(frequent_values), OTHER_GROUP)


def _assign_bins(numbers: "pd.Series[float]", patient_ids: IntArray) -> "pd.Series[Any]":
    """Return the name of each number's bin, or NaN. The outer bins are open-ended."""
    is_known = numbers.notna().to_numpy()
    edges = _select_bin_edges(numbers.to_numpy()[is_known], patient_ids[is_known])
    texts = [np.format_float_positional(edge, trim="-") for edge in edges]
    names = ["any number"]
    if texts:
        inner_names = [f"over {lower} to {upper}" for lower, upper in pairwise(texts)]
        names = [f"up to {texts[0]}", *inner_names, f"over {texts[-1]}"]
    return pd.cut(numbers, [-np.inf, *edges, np.inf], labels=names)


def _select_bin_edges(values: NDArray[np.floating], patient_ids: IntArray) -> list[float]:
    """Return the quartiles of `values` as ascending bin edges, after `generalize_quantile`.

    An edge is omitted if it would leave a bin with fewer than `MIN_PATIENTS_PER_VALUE` patients.
    """
    quartiles = np.quantile(values, QUARTILES)
    spread = (quartiles[-1] - quartiles[0]) or np.ptp(values)
    # Rounding to two digits of the spread removes the last digits of a date or a record number.
    decimals = 1 - int(np.floor(np.log10(spread)))
    edges: list[float] = []
    for quartile in quartiles:
        edge = round(generalize_quantile(quartile, values, patient_ids), decimals) + 0.0
        in_bin = (values > (edges[-1] if edges else -np.inf)) & (values <= edge)
        bin_patients, higher_patients = patient_ids[in_bin], patient_ids[values > edge]
        if has_min_patient_count(bin_patients) and has_min_patient_count(higher_patients):
            edges.append(edge)
    return edges
