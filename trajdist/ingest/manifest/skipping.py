"""Find the invalid rows that --skip-bad cannot drop without changing another row's label."""

from collections.abc import Sequence

import pandas as pd

from trajdist.ingest.diagnostics import DUPLICATE_ROW_CAUSE
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import Cells, is_punctuation, map_unique_values


def reject_repeated_rows(table: Table, keys: pd.DataFrame, targets: pd.DataFrame) -> None:
    """Report rows with an image whose `keys` (identifiers and region) repeat a row's.

    A repeat can be skipped only if its `targets` are equal too, or its image name is only
    punctuation. Otherwise the order of the rows would decide the label.
    """
    is_repeat = keys.duplicated() & (keys["image"] != "")
    if not is_repeat.any():
        return
    has_other_target = ~pd.concat([keys, targets], axis=1, ignore_index=True).duplicated()
    is_conflict = is_repeat & has_other_target & ~map_unique_values(keys["image"], is_punctuation)
    table.reject_rows(
        keys["image"][is_conflict],
        "repeats an earlier row with a different label or event. Give each image one row, with "
        "its findings in one cell, such as Effusion|Mass, or add --merge-rows",
        is_skippable=False,
    )
    table.reject_rows(
        keys["image"][is_repeat & ~is_conflict], "repeats an earlier row", cause=DUPLICATE_ROW_CAUSE
    )


def reject_unattributed_labels(
    table: Table,
    options: PackOptions,
    row_identifiers: pd.DataFrame,
    unidentified_rows: Sequence[int],
) -> None:
    """Report, as not skippable, invalid rows that may contain another row's label or event.

    Args:
        table: The table, to which the rows are reported.
        options: The options of `pack`.
        row_identifiers: The `patient` and `image` of each row that matches the header.
        unidentified_rows: The rows whose patient or series is invalid.
    """
    event_columns = [event.column for event in options.events]
    if options.horizon:
        event_columns += options.label or ([] if options.events else ["label"])
    event_columns = [
        name
        for name in event_columns
        if table.has_column(name) and table.get_source_table(name) is table
    ]
    for name in event_columns:
        cells = table.read_nullable_column(name, options.missing)
        table.reject_rows(
            cells[cells.index.isin(unidentified_rows) & (cells != "")],
            f"this {name!r} belongs to no valid patient or series, which would lose its event",
            is_skippable=False,
        )
    if not table.raw_table.malformed_rows:
        return
    patient_ids = row_identifiers["patient"] if event_columns else ()
    identifiers = {*row_identifiers["image"], *patient_ids} - {""}
    matches = {
        row: cell.strip()
        for row, cells in table.raw_table.malformed_rows.items()
        for cell in cells
        if cell.strip() in identifiers
    }
    table.reject_rows(
        pd.Series(matches, dtype=str),
        "the row does not match the header, and may contain a label or event of other rows",
        is_skippable=False,
    )


def reject_series_with_unknown_onset(table: Table, series: Cells, is_uncertain: Cells) -> None:
    """Report the other rows of each series that has an `is_uncertain` row.

    The uncertain row may be the first with the finding, from which all of the series' early-warning
    targets are computed.
    """
    is_affected = is_uncertain.groupby(series).transform("any") & ~is_uncertain
    table.reject_rows(
        pd.Series("", table.row_indices)[is_affected],
        "another row of this series has an invalid time or label, and may be its first event",
    )
