"""Parsing a label column in which each cell lists several findings."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from trajdist.errors import TrajdistError
from trajdist.ingest.manifest.class_names import (
    NO_FINDING_NAMES,
    NUMBER_PATTERN,
    build_canonical_name_map,
    validate_and_sort_classes,
)
from trajdist.ingest.manifest.label_syntax import parse_python_list
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.table import MISSING_VALUE_MARKERS
from trajdist.ingest.tables.text import Cells, normalize_cell

LIST_SEPARATORS = "|;,"


def has_python_lists(cells: Cells, options: PackOptions) -> bool:
    """Return whether any cell is a printed Python list of findings.

    An unquoted `[0, 5]` counts as a class name instead if --task is binary or multiclass and there
    is no --finding.
    """
    lists = [text for text in cells.unique() if parse_python_list(text) is not None]
    if options.task in ("binary", "multiclass") and not options.finding:
        return any("'" in text or '"' in text for text in lists)
    return bool(lists)


def find_list_separator(cells: Cells, options: PackOptions) -> str | None:
    """Return the separator of the findings in `cells`, or None if each cell is one class.

    Raises:
        TrajdistError: If `;` or `,` occurs, and no option says whether it is a separator.
    """
    if options.label_separator:
        return options.label_separator
    non_numeric_texts = [text for text in cells.unique() if not NUMBER_PATTERN.fullmatch(text)]
    separators = [
        separator
        for separator in LIST_SEPARATORS
        if any(separator in text for text in non_numeric_texts)
    ]
    if options.finding or options.task == "multilabel":
        return [*separators, "|"][0]
    if options.task or not separators:
        return None
    if separators[0] != "|":
        example = next(text for text in non_numeric_texts if separators[0] in text)
        raise TrajdistError(
            f"the label {example!r} is either a list or one name. Specify which with "
            f"--label-separator '{separators[0]}' or with --task multiclass."
        )
    return "|"


def parse_finding_lists(cells: Cells, split_items: Callable[[str], list[str]]) -> pd.DataFrame:
    """Split each cell with `split_items`, and return one 0/1 column per finding.

    Rows that are blank, or contain only missing-value markers such as `[nan]`, are NaN.
    `NO_FINDING_NAMES` get no column. Lists of only 0 and 1 raise `TrajdistError`.
    """
    codes, texts = pd.factorize(cells)
    item_lists = [list(map(normalize_cell, split_items(text))) for text in texts]
    name_sets = [
        set() if set(items) <= MISSING_VALUE_MARKERS else set(items) for items in item_lists
    ]
    all_names = {name for names in name_sets for name in names}
    has_only_flags = all_names <= {"0", "1", "", *NO_FINDING_NAMES}
    if has_only_flags and any(len(items) > 1 for items in item_lists):
        raise TrajdistError(f"{cells.name!r} contains lists of 0 and 1, which do not name findings")
    canonical_names = build_canonical_name_map(all_names - NO_FINDING_NAMES - {""})
    findings = validate_and_sort_classes(canonical_names.values())
    column_indices = {name: index for index, name in enumerate(findings)}
    indicators = np.zeros((len(texts), len(findings)), dtype=np.float32)
    for row, names in zip(indicators, name_sets, strict=True):
        row_findings = [canonical_names[name] for name in names if name in canonical_names]
        row[[column_indices[name] for name in row_findings]] = 1
    is_unlabelled = (texts == "") | np.array([not names for names in name_sets], dtype=bool)
    indicators[is_unlabelled] = np.nan
    return pd.DataFrame(indicators[codes], cells.index, findings)
