"""Derive and recode a table's columns: --extract, --map and --test-list."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from trajdist.errors import TrajdistError
from trajdist.ingest.manifest.label_syntax import extract_code, parse_python_list
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.joining import normalize_image_keys
from trajdist.ingest.tables.reader import read_text_file
from trajdist.ingest.tables.rules import ExtractRule, MapRule
from trajdist.ingest.tables.table import Table, is_missing_marker
from trajdist.ingest.tables.text import (
    Cells,
    map_unique_values,
    normalize_column_name,
    normalize_value,
)


def extract_columns(table: Table, rule: ExtractRule, options: PackOptions) -> None:
    """Add a column for each named group of `rule`, and report the cells that do not match it.

    A group that has the name of the source column replaces that column.
    """
    markers = [*options.missing, *options.no_image]
    cells = table.read_nullable_column(rule.column, markers).astype(object)
    groups = cells.str.replace("\\", "/").str.extract(rule.pattern)
    table.reject_rows(
        cells[(cells != "") & groups.isna().all(axis=1)],
        f"{rule.column!r} does not match the --extract pattern {rule.pattern.pattern}",
    )
    source_name = normalize_column_name(table.remove_qualifier(rule.column))
    for name in rule.pattern.groupindex:
        if table.has_column(name) and normalize_column_name(name) != source_name:
            raise TrajdistError(
                f"--extract: {table.raw_table.name} already has a column {name!r}. Give the group "
                "another name."
            )
        table.set_column(name, groups[name].fillna(""))


def map_values(tables: Sequence[Table], options: PackOptions) -> None:
    """Apply the --map rules to each of `tables` that has their column.

    The rules apply simultaneously, and one that names its column overrides a general one. The
    tables must not be joined yet, so that a row without a match is not mistaken for a blank.
    """
    rules, report = options.map_rules, tables[0].report
    label_names, separator = options.label or ["label"], options.label_separator or "|"
    counts = dict.fromkeys(rules, 0)
    for table in tables:
        rules_by_column: dict[str, dict[str, MapRule]] = {}
        for rule in sorted(rules, key=lambda rule: bool(rule.column)):
            for name in filter(table.has_column, [rule.column] if rule.column else label_names):
                column_rules = rules_by_column.setdefault(table.get_header_name(name), {})
                old_value = normalize_value(rule.old_value)
                earlier = column_rules.get(old_value, rule)
                if earlier.new_value != rule.new_value and bool(earlier.column) == bool(
                    rule.column
                ):
                    raise TrajdistError(f"--map has two rules for the value {rule.old_value!r}")
                column_rules[old_value] = rule
        for name, column_rules in rules_by_column.items():
            markers = table.find_declared_markers(name, options.missing)
            cells = _map_cells(table.read_column(name), column_rules, markers, separator, counts)
            table.set_column(name, cells)
    for text, rule in zip(options.map, rules, strict=True):
        report.notes.append(f"--map {text} matches {counts[rule] or 'no'} values.")


def apply_test_list(table: Table, list_path: Path, options: PackOptions) -> None:
    """Add a `split` column, which is `test` for the images or patients in a headerless list.

    Raises:
        TrajdistError: If the table has a split column, or the list matches no row.
    """
    if table.has_column("split"):
        raise TrajdistError("--test-list cannot be combined with a column `split`")
    lines = read_text_file(list_path, options.encoding).splitlines()
    entries = pd.Series([text for line in lines if (text := line.strip(' \t"'))], dtype=object)
    key_pairs = [[table.read_column(options.patient), entries]]
    if table.has_column(options.image):
        key_pairs.insert(0, normalize_image_keys(table.read_column(options.image), entries))
    keys, entries = max(key_pairs, key=lambda pair: pair[1].isin(pair[0]).sum())
    is_listed = keys.isin(entries)
    if not is_listed.any():
        raise TrajdistError(f"no line of --test-list {list_path} names an image or a patient")
    table.set_column("split", is_listed.map({True: "test", False: "train"}))
    table.report.notes.append(
        f"{list_path} puts {is_listed.sum()} rows in the test split. "
        f"{(~entries.isin(keys)).sum()} of its {len(entries)} lines match no row."
    )


def _map_cells(
    cells: Cells,
    rules: dict[str, MapRule],
    declared_markers: set[str],
    separator: str,
    counts: dict[MapRule, int],
) -> Cells:
    """Recode whole cells, or else the items of their lists, and add the matches to `counts`.

    The rule for a blank also matches built-in markers such as `NA`, except `declared_markers`.
    """
    cell_counts = cells.value_counts().to_dict()

    def find_rule(text: str) -> MapRule | None:
        value = normalize_value(text)
        if is_missing_marker(value) and value not in declared_markers:
            return rules.get(value) or rules.get("")
        return rules.get(value) or rules.get(extract_code(value))

    def map_cell(text: str) -> str:
        if rule := find_rule(text):
            counts[rule] += cell_counts[text]
            return rule.new_value
        python_items = parse_python_list(text)
        items = python_items or text.split(separator)
        new_items = items.copy()
        for index, item in enumerate(items):
            if item.strip() and (rule := find_rule(item)):
                new_items[index] = rule.new_value
                counts[rule] += cell_counts[text]
        if new_items == items:
            return text
        return repr(new_items) if python_items else separator.join(new_items)

    return map_unique_values(cells, map_cell)
