"""Exclude rows of a joined table: --where and --no-image."""

import math
import operator
from copy import copy

from trajdist.errors import MAX_LISTED_ERRORS, TrajdistError, find_closest_match
from trajdist.ingest.manifest.label_syntax import extract_code
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.numbers import parse_number
from trajdist.ingest.tables.rules import FilterRule
from trajdist.ingest.tables.table import Table, is_missing_marker
from trajdist.ingest.tables.text import Cells, map_unique_values, normalize_cell, normalize_value
from trajdist.ingest.tables.times import read_numbers

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def apply_row_filters(table: Table, options: PackOptions) -> None:
    """Exclude the rows that fail a --where rule, and add a note for each rule.

    Raises:
        TrajdistError: If no row has any value of a `=` rule, or no row remains.
    """
    # Comparisons are last, so that only the remaining rows have to contain numbers.
    rules = sorted(options.filter_rules, key=lambda rule: rule.operator in COMPARISONS)
    for rule in rules:
        _select_joined_rows(table, rule, options)
    unreadable_rows: list[int] = []
    for rule in rules:
        view = copy(table)
        view.allows_join_conflicts = True  # the remaining matches all pass, or all fail
        cells = view.read_column(rule.column)
        with table.report.record_invalid_rows() as invalid_rows:
            is_selected = _evaluate_rule(view, rule, options)
        unreadable_rows += invalid_rows  # excluding these would discard their errors
        excluded_cells = cells[~is_selected & ~cells.index.isin(unreadable_rows)]
        value_counts = excluded_cells.value_counts().head(MAX_LISTED_ERRORS)
        summary = ", ".join(f"{count} {value!r}" for value, count in value_counts.items())
        table.report.notes.append(f"--where {rule} excludes {summary or 'nothing'}.")
        table.exclude_rows(excluded_cells, f"not {rule}", "excluded by --where")
    if rules and table.row_indices.empty:
        raise TrajdistError("no row passes every --where")


def find_rows_without_image(table: Table, options: PackOptions) -> Cells:
    """Return the image cells that are a --no-image marker. An empty marker includes `NA`."""
    markers = set(map(normalize_cell, options.no_image))

    def is_marker(text: str) -> bool:
        value = normalize_cell(text)
        return value in markers or ("" in markers and is_missing_marker(value))

    cells = table.read_column(options.image)
    return cells[map_unique_values(cells, is_marker).astype(bool)]


def exclude_rows_without_image(table: Table, options: PackOptions) -> None:
    """Exclude the rows that --no-image marks. They can still supply an event."""
    if options.no_image and not options.has_inputs:
        cells = find_rows_without_image(table, options)
        table.exclude_rows(cells, "no image at this visit", "excluded by --no-image")
        if table.row_indices.empty:
            raise TrajdistError("--no-image matches every row")


def _select_joined_rows(table: Table, rule: FilterRule, options: PackOptions) -> None:
    """Where several rows of a joined table have one key, drop those that fail `rule`.

    A key keeps its rows if all fail, so that the images with that key fail too. A row with a blank
    is kept, because it takes the value of the key's other rows.
    """
    join = table.find_join(rule.column)
    if not join or join.right_keys.is_unique:
        return
    is_blank = join.table.read_column(rule.column) == ""
    is_selected = _evaluate_rule(join.table, rule, options) & ~is_blank
    is_kept = is_selected | is_blank | ~is_selected.groupby(join.right_keys).transform("any")
    with table.report.collect_errors():
        join.table.report.raise_if_errors()
    join.right_keys = join.right_keys[is_kept]
    join.table.row_indices = join.right_keys.index


def _evaluate_rule(table: Table, rule: FilterRule, options: PackOptions) -> Cells:
    """Return whether each row passes `rule`. A blank fails every comparison."""
    if rule.operator not in COMPARISONS:
        values = map_unique_values(table.read_column(rule.column), normalize_value)
        return values.isin(_parse_value_list(table, rule)) == (rule.operator == "=")
    if math.isnan(bound := parse_number(rule.operand.strip(), options.decimal or ".")):
        raise TrajdistError(f"--where {rule}: {rule.operand!r} is not a number")
    cells = table.read_nullable_column(rule.column, options.missing)
    numbers = read_numbers(table, map_unique_values(cells, extract_code), options)
    is_selected: Cells = COMPARISONS[rule.operator](numbers, bound)
    return is_selected


def _parse_value_list(table: Table, rule: FilterRule) -> list[str]:
    """Return the normalized values of a `=` or `!=` rule, and check that the column has them."""
    cells = table.copy_without_filters().read_column(rule.column)
    column_values = set(map(normalize_value, cells.unique()))
    if normalize_value(rule.operand) in column_values:  # one value, which may contain a comma
        return [normalize_value(rule.operand)]
    rule_values = list(map(normalize_value, rule.operand.split(",")))
    if absent_values := [value for value in rule_values if value not in column_values]:
        closest_value = find_closest_match(absent_values[0], column_values)
        message = f"no row has {absent_values[0]!r}; the closest match is {closest_value!r}"
        if len(absent_values) == len(rule_values) and rule.operator == "=":
            raise TrajdistError(f"--where {rule}: {message}")
        table.report.notes.append(f"Note on --where {rule}: {message}.")
    return rule_values
