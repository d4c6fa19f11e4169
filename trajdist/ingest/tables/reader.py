"""Read the header and cells of a CSV, TSV, Excel or Parquet file, without type inference."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import pandas as pd
import webencodings

from trajdist.errors import TrajdistError
from trajdist.ingest.tables.headers import HeaderSpec
from trajdist.ingest.tables.text import Cells, normalize_column_name

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
PARQUET_SUFFIXES = (".parquet", ".pq")
TABLE_SUFFIXES = (
    ".csv",
    ".tsv",
    ".txt",
    ".csv.gz",
    ".tsv.gz",
    *WORKBOOK_SUFFIXES,
    *PARQUET_SUFFIXES,
)
SEPARATORS = ",;\t|"
MAX_ROWS_ABOVE_HEADER = 20

NumberedRows = Iterable[tuple[int, list[Any]]]


class RawTable(NamedTuple):
    """The header and unparsed cells of a table.

    Attributes:
        name: The name of the table in messages.
        header: The column names.
        cells: The values, indexed by row number in the file and by column index.
        malformed_rows: The rows whose length does not match the header, by row number.
        uses_decimal_point: Whether the format implies that `1.234` has no thousands separator.
        notes: Messages that tell the user how the file was read.
        row_locations: The name of each row in messages, if that is not its number.
        unpivot_row_change: The number of rows that --unpivot added, which may be negative.
    """

    name: str
    header: list[str]
    cells: pd.DataFrame
    malformed_rows: dict[int, tuple[str, ...]] = {}
    uses_decimal_point: bool = True
    notes: list[str] = []
    row_locations: Cells | None = None
    unpivot_row_change: int = 0

    def get_row_locations(self, row_indices: "pd.Index[int]") -> Cells:
        """Return the name of each row in messages, such as `row 3` or a file name."""
        if self.row_locations is None:
            return pd.Series([f"row {row}" for row in row_indices], row_indices, dtype=object)
        return self.row_locations[row_indices]


def read_raw_table(
    source: Path | pd.DataFrame,
    expected_columns: Sequence[str],
    sheet_name: str | None = None,
    encoding: str | None = None,
    stacked_columns: Sequence[str] | None = None,
) -> RawTable:
    """Read a DataFrame, or a file in the format that its extension indicates.

    Args:
        source: A table file, or a DataFrame, which is read like a Parquet file of it: a named
            index becomes columns, and the rows are numbered from 1. It is not modified.
        expected_columns: Identifies the header, which is the first row that contains the most of
            these names. The separator and the sheet are chosen by the same criterion.
        sheet_name: The sheet to read from a workbook.
        encoding: The encoding of a text file. The default is UTF-8.
        stacked_columns: If the header has two rows, every column name that an option uses.

    Raises:
        TrajdistError: If the table is absent, unreadable or empty.
    """
    if isinstance(source, pd.DataFrame):
        name, suffix = "the DataFrame", ""
    elif source.is_file():
        name, suffix = str(source), source.suffix.lower()
    else:
        raise TrajdistError(f"the table {source} does not exist or is not a file")
    if suffix in (".xls", ".ods"):
        raise TrajdistError(f"{name} has an unsupported format. Save it as .xlsx.")
    if sheet_name and suffix not in WORKBOOK_SUFFIXES:
        raise TrajdistError(f"{name} is not a workbook, so it has no sheet {sheet_name!r}")
    header_spec = HeaderSpec(
        set(map(normalize_column_name, expected_columns)),
        None if stacked_columns is None else set(map(normalize_column_name, stacked_columns)),
    )
    try:
        if isinstance(source, pd.DataFrame):
            raw_table = _convert_dataframe(source, name)
        elif suffix in PARQUET_SUFFIXES:
            raw_table = _convert_dataframe(pd.read_parquet(source, dtype_backend="pyarrow"), name)
        elif suffix in WORKBOOK_SUFFIXES:
            raw_table = _read_workbook(source, header_spec, sheet_name)
        else:
            raw_table = _read_delimited_text(source, header_spec, encoding)
    except TrajdistError:
        raise
    except Exception as error:  # each parser raises its own exception types
        raise TrajdistError(f"cannot read {name}: {error}") from None
    if raw_table.cells.empty and not raw_table.malformed_rows:
        raise TrajdistError(f"{raw_table.name} has no rows below a header")
    return raw_table


def read_text_file(path: Path, encoding: str | None) -> str:
    """Read a possibly compressed file, by default as UTF-8 or as its byte-order mark specifies."""
    with fsspec.filesystem("file").open(str(path), compression="infer") as file:
        data = file.read()
    try:
        text: str = webencodings.decode(data, encoding or "utf-8", "strict")[0]
        if "\0" in text:
            raise UnicodeError
    except UnicodeError:
        raise TrajdistError(
            f"{path} is not {encoding or 'UTF-8'} text. Name its encoding with --encoding, such "
            "as cp1252 for Excel in Western Europe and the Americas."
        ) from None
    return text


def _convert_dataframe(frame: pd.DataFrame, table_name: str) -> RawTable:
    """Number the rows from 1, turn a named index into columns, and drop the all-NaN rows."""
    frame = frame.reset_index(drop=not any(frame.index.names))
    cells = frame.set_axis(range(frame.shape[1]), axis=1).set_axis(range(1, len(frame) + 1))
    header = [
        " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)
        for name in frame.columns
    ]
    return RawTable(table_name, header, cells.dropna(how="all"))


def _read_workbook(path: Path, header_spec: HeaderSpec, sheet_name: str | None) -> RawTable:
    """Read the sheet `sheet_name`, or else the one whose header best matches the columns.

    A tie between sheets raises `TrajdistError`. Merged cells are filled, and hidden rows are read
    and counted in a note.
    """
    # openpyxl is slow to import.
    from trajdist.ingest.tables.workbook import fill_merged_cells, read_sheet_layout, read_sheets

    sheets = read_sheets(path, sheet_name)
    sheet_names = list(sheets)
    raw_tables = [
        _build_raw_table(f"{path}, sheet {name}", enumerate(rows, 1), header_spec)
        for name, rows in sheets.items()
    ]
    scores = [header_spec.compute_score(raw_table.header) for raw_table in raw_tables]
    best_names = [
        name for name, score in zip(sheet_names, scores, strict=True) if score == max(scores)
    ]
    if len(best_names) > 1:
        raise TrajdistError(
            f"the sheets {best_names} of {path} match equally. Choose one with --sheet."
        )
    raw_table = raw_tables[sheet_names.index(best_names[0])]
    layout = read_sheet_layout(path, best_names[0])
    notes = []
    if len(hidden_rows := raw_table.cells.index.intersection(layout.hidden_rows)):
        notes.append(
            f"{raw_table.name} has {len(hidden_rows)} hidden rows, starting at row "
            f"{hidden_rows.min()}. They were read like the others; use --where to exclude rows."
        )
    cells = fill_merged_cells(raw_table.cells, layout.merged_ranges)
    return raw_table._replace(cells=cells, notes=notes)


def _read_delimited_text(path: Path, header_spec: HeaderSpec, encoding: str | None) -> RawTable:
    """Read a possibly compressed text table, with the separator that gives the best header."""
    text = read_text_file(path, encoding)
    first_lines = list(islice(io.StringIO(text, newline=None), MAX_ROWS_ABOVE_HEADER + 1))

    def score_separator(separator: str) -> tuple[int, bool]:
        rows = (
            next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            for line in first_lines
        )
        return max(map(header_spec.compute_score, rows), default=(0, False))

    separator = max(SEPARATORS, key=score_separator)
    raw_table = _build_raw_table(str(path), _iterate_csv_rows(text, separator), header_spec)
    return raw_table._replace(uses_decimal_point=separator == ",")


def _iterate_csv_rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row with its number in a spreadsheet. Raise if a stray quote spans other rows."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    row_number = last_line = 0
    try:
        for row in reader:
            if reader.line_num > last_line + 1:
                continuation_lines = [part for cell in row for part in cell.split("\n")[1:]]
                if any(
                    part.count(separator) >= max(len(row) - 1, 1) for part in continuation_lines
                ):
                    raise csv.Error("a quoted cell appears to contain other rows")
            row_number, last_line = row_number + 1, reader.line_num
            yield row_number, row
    except csv.Error as error:
        raise csv.Error(f"look for a stray quote in row {row_number + 1} ({error})") from None


def _build_raw_table(
    table_name: str, numbered_rows: NumberedRows, header_spec: HeaderSpec
) -> RawTable:
    """Find the header, and return the non-blank rows below it as cells or as `malformed_rows`.

    At most `MAX_ROWS_ABOVE_HEADER` non-blank rows may precede the header.
    """
    # There may be millions of rows, and the garbage collector stops tracking tuples of strings.
    non_blank_rows = {
        row_number: tuple(row) for row_number, row in numbered_rows if "".join(row).strip()
    }
    first_rows = dict(islice(non_blank_rows.items(), MAX_ROWS_ABOVE_HEADER + 1))
    header_number, header = header_spec.find_header(first_rows)
    column_count = max(
        (column_number for column_number, cell in enumerate(header, 1) if cell), default=0
    )
    valid_rows, malformed_rows = {}, {}
    for row_number, row in non_blank_rows.items():
        if row_number <= header_number:
            continue
        if len(row) < column_count or "".join(row[len(header) :]).strip():
            malformed_rows[row_number] = row
        else:
            valid_rows[row_number] = row[:column_count]
    cells = pd.DataFrame(
        list(valid_rows.values()), list(valid_rows), range(column_count), dtype=object
    )
    return RawTable(table_name, header[:column_count], cells, malformed_rows)
