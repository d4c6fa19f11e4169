"""Recognize label cells that mean that a row has no label."""

import shlex

from trajdist.errors import TrajdistError
from trajdist.ingest.manifest.class_names import NUMBER_PATTERN
from trajdist.ingest.manifest.label_syntax import (
    is_coded_as_missing,
    is_unknown_label,
    parse_coded_value,
)
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import Cells, normalize_cell, normalize_column_name


def clear_missing_codes(table: Table, cells: Cells) -> Cells:
    """Return `cells` with coded missing values such as `9: unknown` made blank, and add a note."""
    missing_codes = [text for text in cells.unique() if is_coded_as_missing(normalize_cell(text))]
    is_missing = cells.isin(missing_codes)
    if missing_codes:
        table.report.notes.append(
            f"{is_missing.sum()} rows are unlabelled, because {cells.name!r} is in {missing_codes}."
        )
    return cells.mask(is_missing, "")


def check_unknowns_declared(cells: Cells, options: PackOptions) -> None:
    """Raise if a cell such as `unknown` would become a class, grade or finding by default.

    --positive, --grades and a --task of binary, multiclass or multilabel disable the check.
    """
    if options.task in ("binary", "multiclass", "multilabel") or options.positive or options.grades:
        return
    texts = {normalize_cell(text): text for text in cells.unique()}
    unknowns = [name for name in texts if is_unknown_label(name)]
    if options.finding:
        finding = normalize_column_name(options.finding.partition("=")[0])
        unknowns = [name for name in unknowns if normalize_column_name(name) != finding]
    elif options.task == "regression" or any(map(NUMBER_PATTERN.fullmatch, texts)):
        unknowns = list(filter(parse_coded_value, unknowns))  # other words are reported by row
    if not unknowns:
        return
    markers = [texts[name] for name in unknowns]
    missing_options = " ".join(f"--missing {shlex.quote(marker)}" for marker in markers)
    message = (
        f"{cells.name!r} has {markers}, which may mean no label. If so, add {missing_options}."
    )
    if options.task == "ordinal":
        message += " To keep a grade, list it in --grades."
    elif not options.task:
        message += " To keep a class or finding, give --task."
    raise TrajdistError(message)
