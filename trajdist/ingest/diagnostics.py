"""Collect a manifest's validation errors, so that they are reported together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from trajdist.errors import MAX_LISTED_ERRORS, TrajdistError
from trajdist.utils.files import write_csv
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

REPORT_HEADER = b"where,value,reason"
# The causes by which `RowFlow.changes` counts the invalid rows.
INVALID_ROW_CAUSE = "invalid, skipped by --skip-bad"
DUPLICATE_ROW_CAUSE = "duplicate of another row, skipped by --skip-bad"
BAD_IMAGE_CAUSE = "missing or unreadable image, skipped by --skip-bad"


class RowIssue(NamedTuple):
    """A set of rows that are invalid, or excluded, for the same reason."""

    message: str
    rows: pd.DataFrame  # the columns `where` and `value`, indexed like the table
    is_skippable: bool  # whether dropping these rows resolves the issue
    cause: str = INVALID_ROW_CAUSE  # unlike `message`, it contains no cell or option value


class ValidationReport:
    """The errors, exclusions and notes that accumulate while a table is read.

    Attributes:
        source_name: The name of the table in messages.
        general_errors: Errors that concern no particular row, and cannot be skipped.
        row_issues: Invalid rows.
        exclusions: Rows that are dropped without being errors, for example by --where.
        removed_rows: The cause and the rows of each exclusion or merge, in order.
        notes: Messages that tell the user how the table was interpreted.
    """

    def __init__(self, source_name: str) -> None:
        self.source_name = source_name
        self.general_errors: list[str] = []
        self.row_issues: list[RowIssue] = []
        self.exclusions: list[RowIssue] = []
        self.removed_rows: list[tuple[str, pd.Index[int]]] = []
        self.notes: list[str] = []

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Catch a `TrajdistError` in the block and add it to `general_errors`."""
        try:
            yield
        except TrajdistError as error:
            self.general_errors.append(str(error))

    @contextmanager
    def record_invalid_rows(self) -> Iterator[list[int]]:
        """Yield a list that is filled, on exit, with the rows that the block reported."""
        rows: list[int] = []
        start = len(self.row_issues)
        yield rows
        rows += [row for issue in self.row_issues[start:] for row in issue.rows.index]

    def discard_row_issues(self, row_indices: "pd.Index[int]") -> None:
        """Remove `row_indices` from all issues, because errors in excluded rows are irrelevant."""
        issues = [
            issue._replace(rows=issue.rows.drop(row_indices, errors="ignore"))
            for issue in self.row_issues
        ]
        self.row_issues = [issue for issue in issues if len(issue.rows)]

    def get_invalid_rows(self) -> list[int]:
        """Return the index of each invalid row, once for each of its issues."""
        return [row for issue in self.row_issues for row in issue.rows.index]

    def raise_if_errors(
        self, skip_bad: bool | None = None, report_path: Path | None = None
    ) -> None:
        """Raise one `TrajdistError` that lists all errors, if there are any.

        Args:
            skip_bad: If True, do not raise when all errors are skippable rows. None means that the
                command has no --skip-bad, so the message does not suggest it.
            report_path: Where to write the full list if the message truncates it. An earlier
                report at this path is outdated and is removed, but any other file is kept.
        """
        if report_path and _is_report_file(report_path):
            report_path.unlink(missing_ok=True)
        is_skippable = not self.general_errors and all(
            issue.is_skippable for issue in self.row_issues
        )
        if is_skippable and (skip_bad or not self.row_issues):
            return
        lines = [
            *self.general_errors,
            *(line for issue in self.row_issues for line in _format_issue(issue)),
        ]
        if report_path and any(len(issue.rows) > MAX_LISTED_ERRORS for issue in self.row_issues):
            if report_path.exists():
                lines.append(f"The full list was not written: {report_path} is an unrelated file.")
            else:
                write_csv(report_path, _build_issue_table(self.row_issues))
                lines.append(f"{report_path} lists all invalid rows.")
        if is_skippable and skip_bad is not None:
            lines.append("Correct these rows, or skip them with --skip-bad.")
        raise TrajdistError("\n  ".join([f"cannot use {self.source_name}:", *lines]))

    def get_skipped_rows(self) -> pd.DataFrame:
        """Return a row of `where`, `value` and `reason` for each exclusion or issue, if any."""
        return _build_issue_table([*self.exclusions, *self.row_issues])

    def log_summary(self) -> None:
        """Log the notes and the skipped rows. Call this after validation has passed."""
        for note in dict.fromkeys(self.notes):
            logger.info(note)
        for issue in [*self.exclusions, *self.row_issues]:
            details = "\n".join(_format_issue(issue))
            logger.info(f"Skipped {len(issue.rows)} of the rows: {details}")


def _is_report_file(path: Path) -> bool:
    """Return whether `path` is a readable file whose first line is `REPORT_HEADER`."""
    if not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.readline(len(REPORT_HEADER) + 2).rstrip() == REPORT_HEADER


def _format_issue(issue: RowIssue) -> Iterator[str]:
    """Yield the lines of `issue`: its message, then at most `MAX_LISTED_ERRORS` of its rows."""
    rows = issue.rows
    yield f"{issue.message}:"
    for where, value in rows.head(MAX_LISTED_ERRORS).itertuples(index=False):
        yield f"  {where}: {value}" if value and value != where else f"  {where}"
    if len(rows) > MAX_LISTED_ERRORS:
        yield f"  ... and {len(rows) - MAX_LISTED_ERRORS} more"


def _build_issue_table(issues: list[RowIssue]) -> pd.DataFrame:
    """Return the `where`, `value` and `reason` of the rows of all `issues`, in row order."""
    parts = [issue.rows.assign(reason=issue.message) for issue in issues]
    return pd.concat(parts).sort_index(kind="stable") if parts else pd.DataFrame()
