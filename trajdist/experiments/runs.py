"""One run of a study: trained without its held-out fold, and then scored once on it."""

import shutil
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.errors import TrajdistError
from trajdist.evaluation.scoring import score_patients
from trajdist.experiments.design import StudyRun
from trajdist.experiments.features import StudyFeatures
from trajdist.experiments.runner import redirect_to_log
from trajdist.metrics.predictions import EvaluationOutput, Predictions
from trajdist.training.train import run_training
from trajdist.utils.files import write_atomically

BRANCHES = ("snapshots", "trajectories")


def execute_run(features: StudyFeatures, run: StudyRun) -> None:
    """Train or resume `run`, save its predictions on the held-out fold, and delete its weights.

    Its checkpoints are deleted too. Standard output is appended to `log.txt` in the run directory.
    """
    design, runtime = features.design, features.runtime
    config = design.build_run_config(run)
    run_directory = RunDirectory(config.out)
    training_data = features.open_run_data(config)
    with redirect_to_log(run_directory.path):
        run_training(config, runtime, training_data)
        cohort = training_data.main_cohort
        weights_path = run_directory.resolve_weights_path(None)  # the best, with early stopping
        patients = cohort.get_split_patients("val")
        _, output = score_patients(weights_path, cohort, patients, config, runtime.device)
    _write_predictions(design.get_predictions_path(run), output)
    # The weights of all runs would fill a disk, and no run is trained on all the data.
    shutil.rmtree(run_directory.checkpoint_manager.directory, ignore_errors=True)
    run_directory.last_weights_path.unlink()
    run_directory.best_weights_path.unlink(missing_ok=True)


def _write_predictions(path: Path, output: EvaluationOutput) -> None:
    """Write both branches' predictions to an owner-only `.npz` file, without the embeddings."""
    arrays = {
        f"{branch}_{name}": array
        for branch in BRANCHES
        for name, array in getattr(output, branch)._asdict().items()
    }
    with write_atomically(path, private=True) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def read_predictions(path: Path) -> EvaluationOutput:
    """Read the predictions that `execute_run` saved.

    Raises:
        TrajdistError: If the file is corrupt.
    """
    try:
        with np.load(path) as archive:
            snapshots, trajectories = (
                Predictions._make(archive[f"{branch}_{name}"] for name in Predictions._fields)
                for branch in BRANCHES
            )
    except (BadZipFile, EOFError, KeyError, ValueError) as error:
        raise TrajdistError(
            f"{path} is corrupt ({error}). Remove it to train that run again."
        ) from None
    return EvaluationOutput.from_snapshots(snapshots)._replace(trajectories=trajectories)
