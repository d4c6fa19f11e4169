"""Access by name to the text columns of a table and of the tables that are joined to it."""

import re
from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass

import pandas as pd

from trajdist.errors import TrajdistError, find_closest_match, raise_if_errors
from trajdist.ingest.diagnostics import INVALID_ROW_CAUSE, RowIssue, ValidationReport
from trajdist.ingest.manifest.label_syntax import parse_coded_value
from trajdist.ingest.tables.reader import RawTable
from trajdist.ingest.tables.text import (
    Cells,
    map_unique_values,
    normalize_cell,
    normalize_column_name,
    normalize_value,
    to_text,
)

MISSING_VALUE_MARKERS = {"na", "n/a", "#n/a", "nan", "nat", "<na>", "null"}
# SAS and Stata write a missing value as `.`, or with its reason as `.: text` or `.a: text`.
DOT_MISSING_VALUE_PATTERN = re.compile(r"\.|\.[a-z_]? ?:.*")
QUALIFIER_SEPARATOR = ":"  # as in `TABLE:COLUMN`


@dataclass
class TableJoin:
    """A second table, and the keys that match its rows to those of the main table."""

    table: "Table"
    right_keys: Cells  # the key of each row of `table`
    left_keys: Cells  # the key of each row of the main table


class Table:
    """A table whose columns are read by name, as text, and whose invalid rows go to a report.

    Args:
        raw_table: The header and cells.
        report: Receives the invalid rows, the exclusions and the notes.
        aliases: The normalized names by which `TABLE:COLUMN` can refer to this table.

    Attributes:
        row_indices: The rows that have not been excluded.
        unfiltered_row_indices: The rows before --where is applied.
        joins: The joined tables.
        patient_id_issuers: The issuer of each row's patient ID, from DICOM headers.
        volume_keys: Equal for the files of one DICOM series, in a directory packed with --volume.
        volume_files: The paths of the files of each row's series, once its rows are merged.
        allows_join_conflicts: Whether a row may match joined rows that differ in a column.
        date_order: The date order that one column has determined, as a default for the others.
    """

    def __init__(
        self, raw_table: RawTable, report: ValidationReport, aliases: frozenset[str] = frozenset()
    ) -> None:
        self.raw_table, self.report, self.aliases = raw_table, report, aliases
        self.row_indices = self.unfiltered_row_indices = raw_table.cells.index
        self.joins: list[TableJoin] = []
        self.volume_keys: Cells | None = None
        self.volume_files: Cells | None = None
        self.patient_id_issuers: Cells | None = None
        self.allows_join_conflicts = False
        self.date_order: str | None = None
        report.notes += raw_table.notes
        reasons = {
            row: f"{len(cells)} cells, but the header has {len(raw_table.header)}"
            for row, cells in raw_table.malformed_rows.items()
        }
        self.reject_rows(pd.Series(reasons, dtype=str), "the row does not match the header")

    def copy_without_filters(self) -> "Table":
        """Return a shallow copy that includes the rows that --where excluded."""
        table = copy(self)
        table.row_indices = self.unfiltered_row_indices
        return table

    def compute_series_ids(self, patient_column: str, series_column: str | None) -> Cells:
        """Return an integer ID for each row's pair of patient and series."""
        columns = [self.read_column(name) for name in filter(None, [patient_column, series_column])]
        return columns[0].groupby([cells.to_numpy() for cells in columns]).ngroup()

    def has_matching_row(self, column_name: str) -> Cells:
        """Return whether each row has a match in the table that contains `column_name`."""
        if join := self.find_join(column_name):
            return join.left_keys.loc[self.row_indices].isin(join.right_keys)
        return pd.Series(True, self.row_indices)

    def has_column(self, column_name: str) -> bool:
        """Return whether this table or a joined table has the column."""
        return bool(self._find_column_indices(column_name) or self.find_join(column_name))

    def require_columns(self, columns: Iterable[tuple[str, str]]) -> None:
        """Raise if any of `columns`, which are `(column name, option)` pairs, is absent."""
        require_columns([self, *(join.table for join in self.joins)], columns)

    def find_join(self, column_name: str, prefer_joined: bool = False) -> TableJoin | None:
        """Return the join that supplies a column. If this table has it, `prefer_joined` decides."""
        if not prefer_joined and self._find_column_indices(column_name):
            return None
        return next((join for join in self.joins if join.table.has_column(column_name)), None)

    def get_source_table(self, column_name: str, prefer_joined: bool = False) -> "Table":
        """Return the table that supplies a column, as `find_join` determines it."""
        join = self.find_join(column_name, prefer_joined)
        return join.table if join else self

    def get_header_name(self, column_name: str) -> str:
        """Return the spelling of a column in this table's header."""
        return self.raw_table.header[self._find_column_indices(column_name)[0]]

    def remove_qualifier(self, column_name: str) -> str:
        """Return the `COLUMN` of a `TABLE:COLUMN` name, and any other name unchanged."""
        qualifier, separator, name = column_name.partition(QUALIFIER_SEPARATOR)
        aliases = self.aliases.union(*(join.table.aliases for join in self.joins))
        return name if separator and normalize_column_name(qualifier) in aliases else column_name

    def set_column(self, column_name: str, cells: Cells) -> None:
        """Replace the values of a column in the rows of `cells`, or append it as a new column."""
        header, frame = self.raw_table.header, self.raw_table.cells.copy(deep=False)
        if indices := self._find_column_indices(column_name):
            frame[indices[0]] = cells.astype(object).combine_first(frame[indices[0]].astype(object))
        else:
            frame[len(header)], header = cells, [*header, column_name]
        self.raw_table = self.raw_table._replace(header=header, cells=frame)

    def read_column(self, column_name: str, prefer_joined: bool = False) -> Cells:
        """Read a column as stripped text. Rows without a match in a joined table are blank.

        `prefer_joined` selects the joined table if both have the column. Rows whose matches in the
        joined table differ are reported as invalid. A repeated column name raises `TrajdistError`.
        """
        if join := self.find_join(column_name, prefer_joined):
            return self._read_joined_column(column_name, join)
        column_indices = self._find_column_indices(column_name)
        if len(column_indices) > 1:
            raise TrajdistError(
                f"{self.raw_table.name} has {len(column_indices)} columns named {column_name!r}"
            )
        cells = self.raw_table.cells[column_indices[0]].loc[self.row_indices].tolist()
        return pd.Series(
            list(map(to_text, cells)), self.row_indices, dtype=object, name=column_name
        )

    def read_required_column(self, column_name: str) -> Cells:
        """Read a column, and report its blank cells as invalid."""
        cells = self.read_column(column_name)
        self.reject_rows(cells[cells == ""], f"{column_name!r} is blank")
        return cells

    def read_nullable_column(
        self, column_name: str, missing_value_rules: Sequence[str], prefer_joined: bool = False
    ) -> Cells:
        """Read a column, with missing-value markers replaced by blanks.

        Args:
            column_name: The column to read.
            missing_value_rules: Additional markers, each as `MARKER` or `COLUMN=MARKER`.
            prefer_joined: Whether to read the joined table's column if both tables have it.
        """
        declared_markers = self.find_declared_markers(column_name, missing_value_rules)

        def is_missing(text: str) -> bool:
            coded_value = parse_coded_value(text)
            is_declared_code = bool(coded_value and coded_value.code in declared_markers)
            return is_missing_marker(text) or text in declared_markers or is_declared_code

        cells = self.read_column(column_name, prefer_joined)
        return map_unique_values(
            cells, lambda text: "" if is_missing(normalize_value(text)) else text
        )

    def find_declared_markers(
        self, column_name: str, missing_value_rules: Sequence[str]
    ) -> set[str]:
        """Return the normalized markers of the `missing_value_rules` that apply to a column."""
        names = {"", *map(normalize_column_name, [column_name, self.remove_qualifier(column_name)])}
        rules = (rule.rpartition("=") for rule in missing_value_rules)
        return {
            normalize_value(marker)
            for column, _, marker in rules
            if normalize_column_name(column) in names
        }

    def reject_rows(
        self, cells: Cells, message: str, is_skippable: bool = True, cause: str = INVALID_ROW_CAUSE
    ) -> None:
        """Report the rows of `cells` as invalid, unless they were already reported with `message`.

        The rows stay in `row_indices`.

        Args:
            cells: The values to show, indexed by row. Nothing is reported if it is empty.
            message: Why the rows are invalid.
            is_skippable: Whether --skip-bad may drop the rows.
            cause: The key of `RowFlow.changes` that counts the rows if they are dropped.
        """
        reported = [
            issue.rows.index for issue in self.report.row_issues if issue.message == message
        ]
        if len(cells) and not any(cells.index.isin(rows).all() for rows in reported):
            issue = RowIssue(message, self._build_issue_rows(cells), is_skippable, cause)
            self.report.row_issues.append(issue)

    def exclude_rows(self, cells: Cells, reason: str, cause: str) -> None:
        """Drop the rows of `cells` without an error.

        Args:
            cells: The values to show, indexed by row.
            reason: Why the rows are dropped, for the log and the private list of skipped rows.
            cause: The key of `RowFlow.changes` that counts them. It must contain no cell value.
        """
        if len(cells):
            self.report.removed_rows.append((cause, cells.index))
            self.report.exclusions.append(
                RowIssue(reason, self._build_issue_rows(cells), is_skippable=True)
            )
            self.row_indices = self.row_indices.difference(cells.index)
            self.report.discard_row_issues(cells.index)

    def get_row_locations(self, row_indices: "pd.Index[int]") -> Cells:
        """Return the name of each row in messages, such as `row 3` or a file name."""
        return self.raw_table.get_row_locations(row_indices)

    def _build_issue_rows(self, cells: Cells) -> pd.DataFrame:
        """Pair `cells` with their locations, including their source row in the joined table."""
        locations = self.get_row_locations(cells.index)
        if join := self.find_join(str(cells.name)):
            right_keys = join.right_keys.drop_duplicates()
            row_names = " (" + join.table.get_row_locations(right_keys.index) + " of the labels)"
            suffixes = row_names.set_axis(right_keys.to_numpy())
            locations = locations + join.left_keys.loc[cells.index].map(suffixes).fillna("")
        return pd.DataFrame({"where": locations, "value": cells})

    def _find_column_indices(self, column_name: str) -> list[int]:
        """Return the indices of the columns that match exactly, or else after normalization."""
        header, expected = self.raw_table.header, normalize_column_name(column_name)
        indices = [
            index for index, name in enumerate(header) if normalize_column_name(name) == expected
        ]
        qualifier, _, name = column_name.partition(QUALIFIER_SEPARATOR)
        if name and not indices and normalize_column_name(qualifier) in self.aliases:
            return self._find_column_indices(name)
        return [index for index in indices if header[index] == column_name] or indices

    def _read_joined_column(self, column_name: str, join: TableJoin) -> Cells:
        """Return each row's first non-blank match, and report rows whose matches differ."""
        cells = join.table.read_column(column_name)
        entries = pd.DataFrame({"key": join.right_keys, "text": cells})[cells != ""]
        entries = entries.assign(normalized=map_unique_values(entries["text"], normalize_cell))
        entries = entries.drop_duplicates(["key", "normalized"])
        text_by_key = entries.drop_duplicates("key").set_index("key")["text"]
        left_keys = join.left_keys.loc[self.row_indices]
        joined_cells = left_keys.map(text_by_key).astype(object).fillna("").rename(column_name)
        if self.allows_join_conflicts:
            return joined_cells
        has_conflict = left_keys.isin(entries["key"][entries.duplicated("key")])
        self.reject_rows(
            joined_cells[has_conflict],
            f"several rows of the labels match, and differ in {column_name!r}; the first is shown",
        )
        return joined_cells


def is_missing_marker(text: str) -> bool:
    """Return whether a normalized cell is a built-in marker of a missing value, such as `na`."""
    return text in MISSING_VALUE_MARKERS or bool(DOT_MISSING_VALUE_PATTERN.fullmatch(text))


def require_columns(tables: Sequence[Table], columns: Iterable[tuple[str, str]]) -> None:
    """Raise if one of the `(column name, option)` pairs in `columns` is in none of `tables`."""
    header = [name for table in tables for name in table.raw_table.header]
    has_paths = "path" in map(normalize_column_name, header)
    path_hint = " If it is part of the path, use --extract." * has_paths
    raise_if_errors(
        f"cannot use {tables[0].raw_table.name}",
        (
            f"the table has no column {name!r}; the closest match is "
            f"{find_closest_match(name, header)!r}. Name the correct column with {option}."
            + path_hint
            * (option in ("--patient", "--time"))
            for name, option in columns
            if not any(table.has_column(name) for table in tables)
        ),
    )
