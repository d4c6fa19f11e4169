"""Read a manifest's split column, and report patients or images that are in several splits."""

import pandas as pd

from trajdist.ingest.options import NO_COLUMN, PackOptions
from trajdist.ingest.splits import parse_split_names
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import Cells


def read_split_column(
    table: Table, options: PackOptions, identifiers: pd.DataFrame
) -> Cells | None:
    """Return each row's split name, or None without a split column or if the options ignore it.

    This reports invalid names, patients in several splits, fractions that leave no training
    patient, and a --val or --test fraction for a split that the column already has.
    """
    has_split_column = options.split != NO_COLUMN and table.has_column(options.split or "split")
    table.report.general_errors += options.find_fraction_errors(has_split_column)
    if has_split_column and options.is_all_test:
        table.report.notes.append("--test 1 overrides the splits that the data specifies.")
    if not has_split_column or options.is_all_test:
        return None
    cells = table.read_column(options.split or "split")
    splits = parse_split_names(cells)
    table.reject_rows(cells[splits.isna()], "the split must be train, val or test")
    for name, fraction in {"val": options.val, "test": options.test}.items():
        if fraction and (splits == name).any():
            table.report.general_errors.append(
                f"--{name} has no effect: the split column already has {name} rows"
            )
    reject_split_leakage(table, identifiers["patient"], identifiers["patient"], splits, "patients")
    return splits


def reject_split_leakage(
    table: Table,
    identity_keys: Cells,
    display_names: Cells,
    splits: Cells | None,
    entity_description: str,
) -> None:
    """Report the first row of each key that occurs in more than one split, as not skippable.

    Args:
        table: The table, to which the rows are reported.
        identity_keys: Equal for rows that must be in the same split. Blank keys are ignored.
        display_names: The name of each row in the message.
        splits: Each row's split, or None if the table has no split column.
        entity_description: A plural noun for what the keys identify, such as `patients`.
    """
    if splits is None:
        return
    assignments = identity_keys.to_frame("identity").assign(split=splits).dropna().drop_duplicates()
    is_repeated = assignments.duplicated("identity", keep=False)
    assignments = assignments[is_repeated & (assignments["identity"] != "")]
    if len(assignments):
        locations = assignments["split"] + " (" + table.get_row_locations(assignments.index) + ")"
        joined_locations = locations.groupby(assignments["identity"]).transform(" and ".join)
        first_rows = assignments.drop_duplicates("identity").index
        table.reject_rows(
            display_names.loc[first_rows] + " is in " + joined_locations.loc[first_rows],
            f"{len(first_rows)} {entity_description} are in more than one split, which would "
            "inflate every score",
            is_skippable=False,
        )
