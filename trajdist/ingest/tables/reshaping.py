"""Reshape tables before their columns are interpreted: unpivot one, or concatenate several."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.ingest.tables.reader import RawTable
from trajdist.ingest.tables.rules import UnpivotRule
from trajdist.ingest.tables.text import normalize_column_name, normalize_text, to_text


def unpivot_table(
    raw_table: RawTable, rules: Sequence[UnpivotRule], keep_blank_visits: bool
) -> RawTable:
    """Turn the columns that match `rules` into one row per visit, and repeat the other columns.

    A visit whose cells are all blank gets no row, unless `keep_blank_visits` is set. A table
    without such columns is unchanged.

    Raises:
        TrajdistError: If two columns have the same visit and rule, or a new column's name is taken.
    """
    visit_names: dict[str, str] = {}  # the first spelling of each visit
    columns_by_visit: dict[str, dict[str, int]] = defaultdict(dict)
    other_indices = []
    for index, name in enumerate(raw_table.header):
        matches = [(rule, match[1]) for rule in rules if (match := rule.pattern.fullmatch(name))]
        if not matches:
            other_indices.append(index)
            continue
        # `{visit}_KL` also matches `V00_left_KL`, so the most specific rule applies.
        rule, visit = min(matches, key=lambda pair: len(pair[1]))
        visit = visit_names.setdefault(normalize_text(visit), visit.strip())
        if columns_by_visit[visit].setdefault(rule.value_column, index) != index:
            raise TrajdistError(f"{raw_table.name} has several columns named {name!r}")
    if not columns_by_visit:
        return raw_table
    other_names = [raw_table.header[index] for index in other_indices]
    visit_tables = {
        visit: raw_table.cells[list(columns.values())].set_axis(list(columns), axis=1).map(to_text)
        for visit, columns in columns_by_visit.items()
    }
    values = (
        pd.concat(visit_tables).fillna("").swaplevel().sort_index(level=0, sort_remaining=False)
    )
    new_names = [rules[0].key_column, *values.columns]
    raise_if_errors(
        f"cannot apply --unpivot to {raw_table.name}",
        (
            f"the table already has a column {name!r}"
            for name in new_names
            if normalize_column_name(name) in map(normalize_column_name, other_names)
        ),
    )
    is_blank = (values == "").all(axis=1) & (not keep_blank_visits)
    values = values[~is_blank]
    source_rows, visits = values.index.get_level_values(0), values.index.get_level_values(1)
    first_row = max(raw_table.malformed_rows, default=0) + 1
    rows = pd.RangeIndex(first_row, first_row + len(values))
    parts = [raw_table.cells.loc[source_rows, other_indices], visits.to_frame(), values]
    cells = pd.concat([part.set_axis(rows) for part in parts], axis=1, ignore_index=True)
    locations = raw_table.get_row_locations(source_rows).set_axis(rows) + ", " + visits
    malformed_locations = raw_table.get_row_locations(pd.Index(list(raw_table.malformed_rows)))
    note = (
        f"Unpivoted {raw_table.name} into {len(rows)} rows, with {rules[0].key_column!r} in "
        f"{list(columns_by_visit)}. {is_blank.sum()} entirely blank visits have no row."
    )
    return raw_table._replace(
        header=other_names + new_names,
        cells=cells,
        row_locations=pd.concat([malformed_locations, locations]),
        notes=[*raw_table.notes, note],
        unpivot_row_change=len(cells) - len(raw_table.cells),
    )


def concatenate_tables(
    table_name: str, raw_tables: Sequence[RawTable], used_columns: Sequence[str]
) -> RawTable:
    """Append the rows of `raw_tables`, and align their columns by normalized name.

    Raises:
        TrajdistError: If one of `used_columns` is in only some of the tables.
    """
    header: dict[Any, str] = {}  # by normalized name and occurrence
    malformed_rows: dict[int, tuple[str, ...]] = {}
    frames, locations, row_offset = [], [], 0
    for raw_table in raw_tables:
        names = pd.Series(list(map(normalize_column_name, raw_table.header)))
        keys = list(zip(names, names.groupby(names).cumcount(), strict=True))
        header = dict(zip(keys, raw_table.header, strict=True)) | header
        cells = raw_table.cells.astype(object).set_axis(pd.MultiIndex.from_tuples(keys), axis=1)
        frames.append(cells.set_axis(cells.index + row_offset))
        rows = pd.Index([*cells.index, *raw_table.malformed_rows], dtype=int)
        row_names = f"{raw_table.name}, " + raw_table.get_row_locations(rows)
        locations.append(row_names.set_axis(rows + row_offset))
        malformed_rows |= {row + row_offset: text for row, text in raw_table.malformed_rows.items()}
        row_offset += max(rows, default=0)
    used_keys = {(normalize_column_name(name), 0) for name in used_columns} & header.keys()
    raise_if_errors(
        f"cannot concatenate {table_name}",
        (
            f"{raw_table.name} has no column {header[key]!r}"
            for raw_table, frame in zip(raw_tables, frames, strict=True)
            for key in sorted(used_keys - set(frame.columns))
        ),
    )
    cells = pd.concat(frames)
    notes = [f"{table_name} matches {len(raw_tables)} files, with {len(cells)} rows."]
    return RawTable(
        table_name,
        [header[key] for key in cells.columns.tolist()],
        cells.set_axis(range(cells.shape[1]), axis=1),
        malformed_rows,
        all(raw_table.uses_decimal_point for raw_table in raw_tables),
        notes + [note for raw_table in raw_tables for note in raw_table.notes],
        pd.concat(locations),
        sum(raw_table.unpivot_row_change for raw_table in raw_tables),
    )
