"""Merge the rows of one image or volume: --merge-rows, and the files of a DICOM series."""

from pathlib import Path

import pandas as pd

from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import Cells, map_unique_values, normalize_cell


def merge_finding_rows(table: Table, options: PackOptions) -> None:
    """Merge the rows that are equal in every used column except the labels, and list their labels.

    The rows of a joined table are merged if they have the same key.
    """
    label_names = list(filter(table.has_column, options.label or ["label"]))
    joined_names = []
    for name in label_names:
        if join := table.find_join(name, prefer_joined=True):
            _merge_labels(join.table, name, join.right_keys, options)
            joined_names.append(name)
    key_names = [
        name
        for name, option in [*options.get_required_columns(), ("split", "--split")]
        if option not in ("--label", "--where") and table.has_column(name)
    ]
    key_columns = [table.read_column(name) for name in key_names]
    key_columns += [table.read_column(name, prefer_joined=True) for name in joined_names]
    group_ids = key_columns[0].groupby([cells.to_numpy() for cells in key_columns]).ngroup()
    for name in label_names:
        if name not in joined_names:
            _merge_labels(table, name, group_ids, options)
    is_repeat = group_ids.duplicated()
    table.report.removed_rows.append(("merged by --merge-rows", group_ids.index[is_repeat]))
    table.row_indices = table.row_indices[~is_repeat.to_numpy()]
    table.report.notes.append(
        f"--merge-rows leaves {len(table.row_indices)} of {len(is_repeat)} rows."
    )


def merge_slice_rows(
    table: Table, volume_keys: Cells, directory: Path, options: PackOptions
) -> None:
    """Keep one row for each DICOM series, and store the paths of its files in `volume_files`.

    A series is reported if its files differ in a column that describes the patient or the label.
    """
    keys = volume_keys.loc[table.row_indices]
    is_first, names = ~keys.duplicated(), table.get_row_locations(keys.index)
    columns = [*options.get_required_columns(), ("label", "--label"), ("split", "--split")]
    for name, option in columns:
        if option not in ("--image", "--where", "--keep") and table.has_column(name):
            has_conflict = table.read_column(name, True).groupby(keys).transform("nunique") > 1
            message = f"the files of this DICOM series differ in {name!r}"
            table.reject_rows(names[is_first & has_conflict], message)
    files = (f"{directory}/" + names).groupby(keys).agg(tuple)
    table.volume_files = keys[is_first].map(
        files.map(lambda paths: paths[0] if len(paths) == 1 else paths)
    )
    table.report.removed_rows.append(("merged into the volume of a series", keys.index[~is_first]))
    table.row_indices = keys.index[is_first]


def _merge_labels(table: Table, column_name: str, keys: Cells, options: PackOptions) -> None:
    """Replace each label with the list of the distinct labels of the rows that have its key."""
    cells = table.read_nullable_column(column_name, options.missing)
    values = pd.DataFrame({"key": keys, "value": map_unique_values(cells, normalize_cell)})
    is_listed = (cells != "") & ~values.duplicated()
    separator = options.label_separator or "|"
    lists = (cells[is_listed].astype(object) + separator).groupby(keys[is_listed]).sum()
    table.set_column(column_name, keys.map(lists.str.removesuffix(separator)).fillna(""))
