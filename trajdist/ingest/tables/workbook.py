"""Read the sheets of an Excel workbook as the text that they display.

pandas is not used because it reads a formula error as blank, and a blank event time means that
there was no event.
"""

import re
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import iterparse

import pandas as pd
from openpyxl import load_workbook
from openpyxl.worksheet.cell_range import CellRange

from trajdist.errors import TrajdistError
from trajdist.ingest.tables.text import MAX_EXACT_INTEGER, normalize_cell, to_text

Sheets = dict[str, list[list[Any]]]


class SheetLayout(NamedTuple):
    """A sheet's merged cell ranges and hidden row numbers."""

    merged_ranges: list[CellRange]
    hidden_rows: list[int]


def read_sheet_layout(path: Path, sheet_name: str) -> SheetLayout:
    """Read a sheet's merged ranges and hidden rows.

    openpyxl exposes them only in its editable mode, which keeps every cell of every sheet in
    memory, so this streams the sheet's XML.
    """
    layout, row_number = SheetLayout([], []), 0
    with (
        closing(load_workbook(path, read_only=True)) as workbook,
        workbook[sheet_name]._get_source() as source,
    ):
        for _, element in iterparse(source):
            if element.tag.endswith("}row"):
                row_number = int(float(element.get("r", row_number + 1)))
                if element.get("hidden") in ("1", "true"):
                    layout.hidden_rows.append(row_number)
                element.clear()
            elif element.tag.endswith("}mergeCell"):
                layout.merged_ranges.append(CellRange(element.get("ref")))
    return layout


def fill_merged_cells(cells: pd.DataFrame, merged_ranges: list[CellRange]) -> pd.DataFrame:
    """Copy the value of each merged range to all of its cells.

    `cells` has the non-empty rows below the header, indexed by row number. A range that starts in
    the title or the header is not data, and is ignored.
    """
    values = cells.to_numpy(copy=True)
    for merged_range in merged_ranges:
        if merged_range.min_row in cells.index and merged_range.min_col <= cells.shape[1]:
            rows = cells.index.slice_indexer(merged_range.min_row, merged_range.max_row)
            first_column = merged_range.min_col - 1
            values[rows, first_column : merged_range.max_col] = values[rows.start, first_column]
    return pd.DataFrame(values, cells.index, cells.columns, dtype=object)


def read_sheets(path: Path, sheet_name: str | None) -> Sheets:
    """Read the sheet `sheet_name`, or all sheets, as rows of equal length starting at row 1.

    Cells are text, keyed by sheet title. A formula is read as its cached result.
    """
    sheets = _read_cells(path, sheet_name, use_formula_results=False)
    if any(None in row for rows in sheets.values() for row in rows):
        for name, rows in _read_cells(path, sheet_name, use_formula_results=True).items():
            for row, results in zip(sheets[name], rows, strict=True):
                row[:] = [
                    result if value is None else value
                    for value, result in zip(row, results, strict=True)
                ]
    for rows in sheets.values():
        column_count = max(map(len, rows), default=0)
        rows[:] = [row + [""] * (column_count - len(row)) for row in rows]
    return sheets


def _read_cells(path: Path, sheet_name: str | None, use_formula_results: bool) -> Sheets:
    """Read cells as text. A formula is None unless `use_formula_results` is set."""
    with closing(load_workbook(path, read_only=True, data_only=use_formula_results)) as workbook:
        selected_sheets = [
            sheet
            for sheet in workbook.worksheets
            if not sheet_name or normalize_cell(sheet.title) == normalize_cell(sheet_name)
        ]
        if not selected_sheets:
            raise TrajdistError(f"{path} has no sheet {sheet_name!r}, only {workbook.sheetnames}")
        for sheet in selected_sheets:
            sheet.reset_dimensions()  # some programs write incorrect dimensions
        return {
            sheet.title: [
                [_format_cell(cell, use_formula_results) for cell in row] for row in sheet.rows
            ]
            for sheet in selected_sheets
        }


def _format_cell(cell: Any, is_formula_result: bool) -> str | None:
    """Return the text of an openpyxl `cell`, or None for a formula.

    With `is_formula_result`, a formula without a cached result is `#UNCALCULATED!`. Integers keep
    the zero padding of their format, and use scientific notation from `MAX_EXACT_INTEGER` on.
    """
    value = cell.value
    if cell.data_type == "f":
        return None
    if value is None:
        # An empty formula result has a text type. An uncalculated formula has the default, "n".
        return "#UNCALCULATED!" if is_formula_result and cell.data_type == "n" else ""
    if type(value) is int and abs(value) >= MAX_EXACT_INTEGER:
        # The last digits are lost. Scientific notation makes the cell invalid as an identifier.
        return f"{value:.14e}"
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return to_text(value)
