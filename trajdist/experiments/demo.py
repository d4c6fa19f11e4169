"""The `demo` command: the whole workflow on a synthetic cohort, on one device and offline."""

import csv
import shlex
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.cohort.format import HEADER_FILE
from trajdist.cohort.reader import Cohort
from trajdist.config.loading import load_config
from trajdist.distributed import collectives
from trajdist.distributed.runtime import open_runtime
from trajdist.errors import TrajdistError
from trajdist.evaluation.evaluate import EvaluationResult, evaluate_runs
from trajdist.evaluation.setup import EvaluationOptions
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.progression import sample_visit_counts, write_synthetic_cohort
from trajdist.training.train import run_training
from trajdist.utils.files import write_atomically
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

DEMO_CONFIG_PATH = Path(__file__).with_name("demo.yaml")
PATIENT_COUNT = 500


def run_demo(output_directory: Path) -> EvaluationResult:
    """Generate, pack, train and evaluate in `output_directory`, resuming any earlier demo there.

    Returns:
        The metrics and predictions on the test split.

    Raises:
        TrajdistError: If the directory holds other data, or there are several ranks.
    """
    source_directory = output_directory / "synthetic"
    cohort_path = output_directory / "cohort"
    run_directory = RunDirectory(output_directory / "run")
    overrides = [f"data.path={cohort_path}", f"out={run_directory.path}"]
    config = load_config(DEMO_CONFIG_PATH, overrides)
    _check_output_directory(source_directory, cohort_path, run_directory)
    image_size = config.data.image_size
    with open_runtime(config.train) as runtime:
        if collectives.get_world_size() > 1:
            raise TrajdistError("the demo runs on one device. Start it without a launcher.")
        logger.info(f"1/4  Generating {PATIENT_COUNT} patients, half with a progressing disease")
        if not source_directory.exists():
            visit_counts = sample_visit_counts(PATIENT_COUNT, seed=0)
            with write_atomically(source_directory) as temporary_path:
                write_synthetic_cohort(temporary_path, visit_counts, image_size, seed=0)
        logger.info("2/4  Packing the cohort")
        if not (cohort_path / HEADER_FILE).exists():
            pack_cohort(source_directory / "manifest.csv", cohort_path, PackOptions(), image_size)
        logger.info("3/4  Training both branches")
        run_training(config, runtime)
        logger.info("4/4  Evaluating on held-out patients")
        result = evaluate_runs([run_directory], runtime.device, EvaluationOptions())
    assert result is not None  # the only rank is the main rank
    logger.info(f"\nTo view the run:  {_format_tensorboard_command(run_directory)}")
    return result


def _format_tensorboard_command(run_directory: RunDirectory) -> str:
    """Return the shell command that opens the run's logs in TensorBoard."""
    # The virtual environment may not be on PATH.
    executable_path = Path(sys.executable).with_name("tensorboard")
    program = str(executable_path) if executable_path.exists() else executable_path.name
    return shlex.join([program, "--logdir", str(run_directory.tensorboard_directory)])


def _check_output_directory(
    source_directory: Path, cohort_path: Path, run_directory: RunDirectory
) -> None:
    """Raise `TrajdistError` if any of these paths holds something that the demo did not write."""
    manifest_path = source_directory / "manifest.csv"
    unrelated_path = None
    if source_directory.exists() and not _has_demo_patients(_read_patients(manifest_path)):
        unrelated_path = source_directory
    elif (cohort_path / HEADER_FILE).exists():
        cohort = Cohort(cohort_path)
        metadata = cohort.read_row_metadata(np.arange(len(cohort.patient_indices)))
        if not _has_demo_patients(metadata["patient"]):
            unrelated_path = cohort_path
    elif run_directory.config_path.exists() and not source_directory.exists():
        unrelated_path = run_directory.path
    if unrelated_path:
        raise TrajdistError(
            f"{unrelated_path} exists, and is not the demo's. Choose another --out."
        )


def _read_patients(manifest_path: Path) -> list[str]:
    """Return the manifest's `patient` column, or an empty list if the file does not exist."""
    if not manifest_path.is_file():
        return []
    with manifest_path.open(encoding="utf-8", errors="replace", newline="") as file:
        return [row.get("patient", "") for row in csv.DictReader(file)]


def _has_demo_patients(patient_by_row: Iterable[str]) -> bool:
    """Return whether the rows have exactly the generated patients, with their visit counts."""
    visit_counts = sample_visit_counts(PATIENT_COUNT, seed=0)
    expected = {f"patient-{index:05d}": count for index, count in enumerate(visit_counts)}
    return Counter(patient_by_row) == expected
