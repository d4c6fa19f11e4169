"""The directory that `evaluate` writes to, and the checks that protect other files in it."""

import json
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trajdist.errors import TrajdistError
from trajdist.evaluation.results import get_cohort_name
from trajdist.evaluation.setup import EvaluatedRun
from trajdist.inference.output_formats import (
    is_evaluate_table,
    is_evaluation_page,
    is_metrics_file,
    read_metrics,
)
from trajdist.metrics.populations import Population
from trajdist.metrics.tables import EMBEDDING_COLUMNS
from trajdist.models.spec import ModelSpec
from trajdist.reporting.attachments import AttachmentDirectory
from trajdist.utils.files import (
    check_output_path,
    compute_sha256,
    write_atomically,
    write_csv,
    write_text,
)

DIGEST_PREFIX_LENGTH = 8
DIGEST_KEY = "scoring_digest"
SECONDARY_TABLE_NAMES = ("first", "trajectory", "baseline")


class EvaluationDirectory:
    """The output files of one evaluation, in the directory `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.predictions_path = path / "predictions.csv"
        self.secondary_table_paths = {
            name: path / f"predictions-{name}.csv" for name in SECONDARY_TABLE_NAMES
        }
        self.populations_path = path / "outputs.npz"
        self.attention_path = path / "attention.csv"
        self.embeddings_path = path / "embeddings.csv"
        self.metrics_path = path / "metrics.json"
        self.report_path = path / "report.html"
        self.image_page_path = path / "images.html"

    def check_outputs(
        self, spec: ModelSpec, input_paths: Sequence[Path], has_pages: bool, overwrite: bool
    ) -> None:
        """Raise `TrajdistError` if an output would replace an input or an unrelated file.

        Args:
            spec: The evaluated model, whose task determines the columns of predictions.csv.
            input_paths: The files that must not be replaced, even with `overwrite`.
            has_pages: Whether to check the files of the report too.
            overwrite: Whether files that `evaluate` did not write may be replaced.
        """
        if self.path.exists() and not self.path.is_dir():
            raise TrajdistError(f"--out {self.path} is a file, and must be a directory")
        for path, is_own_file in self._get_recognizers(spec).items():
            is_report_file = path in (self.report_path, self.image_page_path, self.embeddings_path)
            is_unused = path == self.attention_path and not spec.pools_visits
            if not is_unused and (has_pages or not is_report_file):
                check_output_path(path, is_own_file, input_paths, overwrite)
        if has_pages:
            AttachmentDirectory(self.report_path).check_files(overwrite)

    def write_results(
        self, spec: ModelSpec, results: dict[str, Any], tables: dict[str, pd.DataFrame]
    ) -> None:
        """Write metrics.json and the prediction `tables`, of which the first is predictions.csv.

        An earlier evaluation's other files are deleted first, as they may describe other weights.
        """
        for path, is_own_file in self._get_recognizers(spec).items():
            is_replaced = path in (self.metrics_path, self.predictions_path)
            with suppress(ValueError):
                if not is_replaced and path.is_file() and is_own_file(path):
                    path.unlink()
        AttachmentDirectory(self.report_path).remove_files()
        write_text(self.metrics_path, json.dumps(results, indent=2) + "\n")
        main_name, *other_names = tables
        write_csv(self.predictions_path, tables[main_name])
        for name in self.secondary_table_paths.keys() & other_names:
            write_csv(self.secondary_table_paths[name], tables[name])

    def write_populations(self, scoring_digest: str, populations: dict[str, Population]) -> None:
        """Save a run's `populations`, so that `compare` need not score it again."""
        arrays: dict[str, Any] = {
            f"{name}/{field}": values
            for name, population in populations.items()
            for field, values in population._asdict().items()
        }
        arrays[DIGEST_KEY] = np.array(scoring_digest)
        with write_atomically(self.populations_path, private=True) as temporary_path:
            np.savez(temporary_path, **arrays)

    def read_population(self, scoring_digest: str, name: str) -> Population | None:
        """Return a saved population, or None unless it was saved with `scoring_digest`."""
        try:
            with np.load(self.populations_path) as arrays:
                if arrays[DIGEST_KEY] != scoring_digest:
                    return None
                return Population(*(arrays[f"{name}/{field}"] for field in Population._fields))
        except (EOFError, KeyError, OSError, ValueError, zipfile.BadZipFile):
            return None

    def _get_recognizers(self, spec: ModelSpec) -> dict[Path, Callable[[Path], bool]]:
        """Return, for each output file, the test of whether `evaluate` wrote an existing one."""
        table_paths = [self.predictions_path, *self.secondary_table_paths.values()]
        return {
            **dict.fromkeys(table_paths, partial(is_evaluate_table, spec=spec)),
            self.metrics_path: is_metrics_file,
            self.populations_path: _is_populations_file,
            self.attention_path: partial(_has_value_columns, ["attention"]),
            self.embeddings_path: partial(_has_value_columns, EMBEDDING_COLUMNS),
            self.report_path: is_evaluation_page,
            self.image_page_path: is_evaluation_page,
        }


def _has_value_columns(columns: Sequence[str], path: Path) -> bool:
    """Return whether the CSV file `path` has exactly the identifier columns and `columns`."""
    headers = [
        f"patient,{series}time,image,{','.join(columns)}\n".encode() for series in ("", "series,")
    ]
    with path.open("rb") as file:
        return file.readline(len(headers[1])) in headers


def _is_populations_file(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return f"{DIGEST_KEY}.npy" in archive.namelist()


def choose_default_directory(members: Sequence[EvaluatedRun], split: str) -> Path:
    """Return `eval/[ensemble-HASH-][COHORT-[FINGERPRINT-]]SPLIT[-last]` under the first run.

    The cohort's name is added unless it is that run's training cohort, and its fingerprint if
    another cohort of the same name has results there. `-last` is added for the last weights of a
    run that also has best weights.
    """
    run_directory, cohort = members[0].run_directory, members[0].cohort
    is_last = members[0].weights_path == run_directory.last_weights_path
    suffix = f"{split}-last" if is_last and run_directory.best_weights_path.exists() else split
    prefix = ""
    if len(members) > 1:
        digests = "".join(sorted(member.weights_digest for member in members))
        prefix = f"ensemble-{compute_sha256(digests.encode())[:DIGEST_PREFIX_LENGTH]}-"
    parent_directory = run_directory.evaluation_directory
    if members[0].is_training_cohort:
        return parent_directory / f"{prefix}{suffix}"
    prefix += get_cohort_name(cohort.location)
    short_path = parent_directory / f"{prefix}-{suffix}"
    long_path = parent_directory / f"{prefix}-{cohort.fingerprint[:DIGEST_PREFIX_LENGTH]}-{suffix}"
    previous_results = read_metrics(EvaluationDirectory(short_path).metrics_path)
    has_conflict = (
        previous_results is not None
        and previous_results.get("cohort_fingerprint") != cohort.fingerprint
    )
    return long_path if has_conflict or long_path.exists() else short_path
