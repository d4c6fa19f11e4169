"""Account for the difference between the row counts of a source table and of its cohort."""

from collections import Counter

import pandas as pd

from trajdist.cohort.format import RowFlow
from trajdist.imaging.preprocessing import Preprocessing
from trajdist.ingest.tables.table import Table


def compute_row_flow(table: Table, index_rows: "pd.Index[int]", rule: Preprocessing) -> RowFlow:
    """Count the rows that were added or removed, by cause. A removed row has only its first cause.

    Args:
        table: The main table, whose report lists the excluded, merged and invalid rows.
        index_rows: The table row of each row of the cohort, repeated for each of its samples.
        rule: Determines whether a row's samples are slices, feature vectors or tiles.
    """
    raw_table, report = table.raw_table, table.report
    direction = "added" if raw_table.unpivot_row_change > 0 else "removed"
    changes = Counter({f"{direction} by --unpivot": raw_table.unpivot_row_change})
    counted_rows = used_rows = index_rows.unique()
    skipped_rows = [(issue.cause, issue.rows.index) for issue in report.row_issues]
    for cause, rows in [*report.removed_rows, *skipped_rows]:
        new_rows = rows.difference(counted_rows)
        changes[cause] -= len(new_rows)
        counted_rows = counted_rows.append(new_rows)
    expansion = "added by directories of tiles"
    if rule.volume or rule.features:
        expansion = "added by slicing volumes" if rule.volume else "added by files of features"
    changes[expansion] = len(index_rows) - len(used_rows)
    row_count = len(raw_table.cells) + len(raw_table.malformed_rows)
    return RowFlow(
        source_row_count=row_count - raw_table.unpivot_row_change,
        changes={cause: change for cause, change in changes.items() if change},
    )
