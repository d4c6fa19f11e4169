"""Train on patients' image histories, on any number of GPUs; predict from one image.

Each command of the CLI is a function here, with the same options:

    cohort = trajdist.pack("manifest.csv", "cohorts/mine", size=64)
    run = trajdist.train("configs/smoke.yaml", overrides={"data.path": cohort, "out": "runs/a"})
    results = trajdist.evaluate(run)

A name's module is imported when the name is first used, because PyTorch takes seconds to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from trajdist.errors import TrajdistError
from trajdist.version import __version__

if TYPE_CHECKING:
    from trajdist.api.cohorts import CohortInfo, index, inspect, pack
    from trajdist.api.evaluation import compare, evaluate
    from trajdist.api.inference import export, load, predict
    from trajdist.api.project import InitResult, generate_synthetic_data, init
    from trajdist.api.registration import (
        register_alignment,
        register_callback,
        register_encoder,
        register_objective,
        register_task,
    )
    from trajdist.api.submission import submit
    from trajdist.api.training import TrainingRun, demo, pretrain, study, sweep, train
    from trajdist.cluster.submit import Submission
    from trajdist.data.dataset import PatientDataset
    from trajdist.evaluation.compare import ComparisonResult
    from trajdist.evaluation.evaluate import EvaluationResult
    from trajdist.inference.predictor import Predictor
    from trajdist.objectives.alignment import Alignment, BranchOutput, DistillationPairs
    from trajdist.objectives.base import Objective
    from trajdist.objectives.global_mmd import GlobalMMD
    from trajdist.objectives.joint import JointObjective
    from trajdist.tasks.base import Task
    from trajdist.tasks.classification import BinaryTask, MultiClassTask
    from trajdist.tasks.multilabel import MultiLabelTask
    from trajdist.tasks.regression import RegressionTask
    from trajdist.training.callbacks import Callback, CallbackContext
    from trajdist.training.dry_run import DryRunResult
    from trajdist.training.equivalence import EquivalenceResult, check_equivalence

__all__ = [
    "Alignment",
    "BinaryTask",
    "BranchOutput",
    "Callback",
    "CallbackContext",
    "CohortInfo",
    "ComparisonResult",
    "DistillationPairs",
    "DryRunResult",
    "EquivalenceResult",
    "EvaluationResult",
    "GlobalMMD",
    "InitResult",
    "JointObjective",
    "MultiClassTask",
    "MultiLabelTask",
    "Objective",
    "PatientDataset",
    "Predictor",
    "RegressionTask",
    "Submission",
    "Task",
    "TrainingRun",
    "TrajdistError",
    "__version__",
    "check_equivalence",
    "compare",
    "demo",
    "evaluate",
    "export",
    "generate_synthetic_data",
    "index",
    "init",
    "inspect",
    "load",
    "pack",
    "predict",
    "pretrain",
    "register_alignment",
    "register_callback",
    "register_encoder",
    "register_objective",
    "register_task",
    "study",
    "submit",
    "sweep",
    "train",
]

_LAZY_NAMES_BY_MODULE = {
    "api.cohorts": ["CohortInfo", "index", "inspect", "pack"],
    "api.evaluation": ["compare", "evaluate"],
    "api.inference": ["export", "load", "predict"],
    "api.project": ["InitResult", "generate_synthetic_data", "init"],
    "api.registration": [
        "register_alignment",
        "register_callback",
        "register_encoder",
        "register_objective",
        "register_task",
    ],
    "api.submission": ["submit"],
    "api.training": ["TrainingRun", "demo", "pretrain", "study", "sweep", "train"],
    "cluster.submit": ["Submission"],
    "data.dataset": ["PatientDataset"],
    "evaluation.compare": ["ComparisonResult"],
    "evaluation.evaluate": ["EvaluationResult"],
    "inference.predictor": ["Predictor"],
    "objectives.alignment": ["Alignment", "BranchOutput", "DistillationPairs"],
    "objectives.base": ["Objective"],
    "objectives.global_mmd": ["GlobalMMD"],
    "objectives.joint": ["JointObjective"],
    "tasks.base": ["Task"],
    "tasks.classification": ["BinaryTask", "MultiClassTask"],
    "tasks.multilabel": ["MultiLabelTask"],
    "tasks.regression": ["RegressionTask"],
    "training.callbacks": ["Callback", "CallbackContext"],
    "training.dry_run": ["DryRunResult"],
    "training.equivalence": ["EquivalenceResult", "check_equivalence"],
}

if not TYPE_CHECKING:  # a type checker would accept any misspelled name if it saw __getattr__

    def __getattr__(name: str) -> object:
        """Import and return the public object `name`."""
        for module_name, names in _LAZY_NAMES_BY_MODULE.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module_name}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    """List the public names, including those whose modules have not been imported."""
    return list(__all__)
