"""The runs that make up a study, and the checks of its config and output directory."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trajdist.artifacts.overlap import OverlapFinder
from trajdist.cohort.reader import Cohort
from trajdist.config.loading import find_result_affecting_changes, load_config
from trajdist.config.saving import save_config
from trajdist.config.schema import AlignConfig, Config, InitConfig
from trajdist.data.mixture import TrainingData
from trajdist.data.selection import (
    apply_visit_settings,
    exclude_short_histories,
    select_labelled_training_patients,
)
from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.objectives.alignment import Control
from trajdist.objectives.joint import JointObjective
from trajdist.registry import ALIGNMENTS, OBJECTIVES, import_plugins
from trajdist.tasks.class_weights import compute_class_weights
from trajdist.training.encoder_settings import list_encoder_files
from trajdist.training.initialization import (
    build_initial_model,
    collect_external_exposures,
    resolve_init_sources,
)
from trajdist.training.setup import (
    open_checked_training_data,
    open_training_data,
    resolve_objective_name,
)
from trajdist.utils.files import compute_sha256, write_text

UNALIGNED_ARM = "none"
MAX_FOLD_COUNT = 100


class StudyCohort(Cohort):
    """A cohort with `is_for_study` set.

    A study checks overlap once for all its runs, and keeps none of their models.
    """

    is_for_study = True


class StudyArm(NamedTuple):
    """One training condition of a study.

    Attributes:
        method: The alignment method, or `UNALIGNED_ARM`.
        control: The control that replaces the true histories, if any.
        label_multiple: The number of labelled patients, relative to the study's own.
    """

    method: str
    control: Control | None = None
    label_multiple: float = 1

    @property
    def name(self) -> str:
        """The arm's name in file names and in study.json, such as `paired-shuffled`."""
        control_suffix = f"-{self.control}" if self.control else ""
        multiple_suffix = f"-x{self.label_multiple:g}" if self.label_multiple != 1 else ""
        return self.method + control_suffix + multiple_suffix


class StudyRun(NamedTuple):
    """One training run: an arm, its held-out fold, and a repetition below `study.seeds`."""

    arm: StudyArm
    fold: int
    seed_index: int

    @property
    def name(self) -> str:
        """The name of the run's directory and predictions file."""
        return f"{self.arm.name}-fold{self.fold}-seed{self.seed_index}"


class StudyDesign:
    """The runs of a study, their configs, and the files in its output directory.

    Args:
        config: The study's config. Its `plugins` are imported.

    Attributes:
        methods: The alignment methods to compare, without duplicates.
        control_arms: The controls of each method.
        label_multiples: The points of the label-efficiency curve, sorted and including 1.
        runs: One run for each combination of seed, fold and arm.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.output_directory = config.out
        self.config_path = self.output_directory / "study.yaml"
        self.fingerprints_path = self.output_directory / "fingerprints.json"
        self.results_path = self.output_directory / "study.json"
        self.report_path = self.output_directory / "study.html"
        import_plugins(config.plugins)
        self.cohort = Cohort(config.data.path)
        self.folds = range(self.cohort.schema.folds)
        self.methods = list(dict.fromkeys(config.study.methods))
        self.control_arms = {
            method: [StudyArm(method, control) for control in ALIGNMENTS[method].list_controls()]
            for method in self.methods
        }
        self.label_multiples = sorted({1, *config.study.label_multiples})
        arms = [StudyArm(UNALIGNED_ARM)]
        for method, control_arms in self.control_arms.items():
            arms += [StudyArm(method), *control_arms]
        for multiple, method in product(self.label_multiples, [UNALIGNED_ARM, *self.methods]):
            arms += [StudyArm(method, label_multiple=multiple)] * (multiple != 1)
        self.runs = [
            StudyRun(arm, fold, seed_index)
            for seed_index, fold, arm in product(range(config.study.seeds), self.folds, arms)
        ]

    @property
    def is_frozen(self) -> bool:
        """Whether all backbones are frozen, so that runs can train on cached features."""
        frozen_modules = set(self.config.train.freeze)
        is_temporal_frozen = self.config.temporal.shares_backbone or len(frozen_modules) > 1
        return "snapshot.backbone" in frozen_modules and is_temporal_frozen

    def build_fold_config(self, fold: int) -> Config:
        """Return the config that holds out `fold`, with `{fold}` expanded in the `init` paths.

        `data.stage` is cleared.
        """
        init_paths = {
            branch: path and str(path).replace("{fold}", str(fold))
            for branch, path in self.config.init
        }
        data = self.config.data.model_copy(update={"fold": fold, "stage": None})
        return self.config.model_copy(update={"data": data, "init": InitConfig(**init_paths)})

    def build_run_config(self, run: StudyRun) -> Config:
        """Return the training config of `run`.

        Arms share a seed, and therefore their labelled patients, so that their comparison is
        paired. Folds have different seeds, so that their training noise is independent.
        """
        method, control, label_multiple = run.arm
        config = self.build_fold_config(run.fold)
        data = config.data
        if label_multiple != 1:
            labelled_count = self.count_labelled_patients(run.fold, label_multiple)
            data = data.model_copy(update={"labelled_patients": labelled_count})
        overrides = {
            "align": self.build_align_config(method).model_copy(
                update={control: True} if control else {}
            ),
            "data": data,
            "seed": (self.config.seed + MAX_FOLD_COUNT * run.seed_index + run.fold) % 2**32,
            "out": self.output_directory / "runs" / run.name,
        }
        return config.model_copy(update=overrides)

    def build_align_config(self, method: str) -> AlignConfig:
        """Return the config's `align` section if it is for `method`, or else the defaults."""
        is_configured = method == self.config.align.method
        return self.config.align if is_configured else self._build_default_align_config(method)

    def count_labelled_patients(self, fold: int, label_multiple: float = 1) -> int:
        """Return `label_multiple` times the number of labelled patients that train `fold`."""
        cohort = open_training_data(self.build_fold_config(fold), StudyCohort).main_cohort
        return max(round(label_multiple * len(select_labelled_training_patients(cohort))), 1)

    def get_predictions_path(self, run: StudyRun) -> Path:
        """Return the file with the held-out predictions of `run`, which marks it as finished."""
        return self.output_directory / "predictions" / f"{run.name}.npz"

    def list_unfinished_runs(self) -> list[StudyRun]:
        """Return the runs that have no predictions file yet."""
        return [run for run in self.runs if not self.get_predictions_path(run).exists()]

    def validate_setup(self, download: bool = True) -> list[Cohort]:
        """Check every fold's config and data now, so that no run fails on them hours later.

        Args:
            download: Whether to download the backbones' pretrained weights too.

        Returns:
            The training cohorts, with the main cohort first.

        Raises:
            TrajdistError: If the config or data is invalid for a study, a fold is not held out from
                the `init` weights, or the output directory contains a different study.
        """
        raise_if_errors("invalid config for a study", self._find_config_errors())
        for fold in self.folds:
            fold_config = self.build_fold_config(fold)
            training_data = open_checked_training_data(fold_config)
            if fold == 0 or fold_config.init != InitConfig() or fold_config.data.extra:
                build_initial_model(fold_config, training_data, download)
            _check_init_selection(fold_config, training_data.main_cohort)
        self._check_label_counts()
        compute_class_weights(training_data.sources, self.config.train)
        self._check_trajectory_usage(training_data)
        raise_if_errors(
            f"{self.output_directory} contains another study. Choose another out=, or undo",
            self._find_resume_conflicts(training_data.cohorts),
        )
        return training_data.cohorts

    def save_metadata(self, cohorts: Sequence[Cohort]) -> None:
        """Write the fingerprints and the config, which a resumed study must match."""
        write_text(self.fingerprints_path, json.dumps(self._compute_fingerprints(cohorts)))
        save_config(self.config_path, self.config)

    def _build_default_align_config(self, method: str) -> AlignConfig:
        """Return the defaults of `method`, with the `align` settings that all arms share."""
        shared_settings = self.config.align.model_dump(include={"dim", "bandwidth", "options"})
        return AlignConfig.model_validate({"method": method, **shared_settings})

    def _check_label_counts(self) -> None:
        """Raise unless each fold has enough labels for both ends of the label-efficiency curve."""
        extreme_multiples = {self.label_multiples[0], self.label_multiples[-1]} - {1}
        for fold, multiple in product(self.folds, extreme_multiples):
            run = StudyRun(StudyArm(UNALIGNED_ARM, label_multiple=multiple), fold, 0)
            try:
                open_training_data(self.build_run_config(run), StudyCohort)
            except TrajdistError as error:
                raise TrajdistError(
                    f"fold {fold} cannot train with {multiple:g} times its labelled patients (see "
                    f"study.label_multiples): {error}"
                ) from None

    def _check_trajectory_usage(self, training_data: TrainingData) -> None:
        """Raise unless the training data provides the trajectories that each method needs."""
        usages = {
            source.usage
            for source in training_data.sources
            if source.cohort.has_trajectory[source.sampler.patients].any()
        }
        if usages <= {"snapshots"}:
            raise TrajdistError("no training patient has a history, so there is nothing to study")
        for method in self.methods:
            if ALIGNMENTS[method].needs_pairs and "both" not in usages:
                raise TrajdistError(
                    f"the alignment `{method}` needs patients with both snapshots and a history"
                )

    def _find_config_errors(self) -> Iterator[str]:
        """Yield a message for each setting, fold or output path that is invalid for a study."""
        config = self.config
        objective_name = resolve_objective_name(config, self.cohort)
        if not issubclass(OBJECTIVES[objective_name], JointObjective):
            yield f"a study needs objective=joint or a subclass of it, but has {objective_name}"
        if UNALIGNED_ARM in self.methods:
            yield f"study.methods cannot list {UNALIGNED_ARM}, which is every study's baseline"
        if config.data.fold is not None or config.align.shuffled or config.align.self_paired:
            yield "leave data.fold, align.shuffled and align.self_paired unset: the study sets them"
        is_default = config.align == self._build_default_align_config("linear")
        if not is_default and config.align.method not in [UNALIGNED_ARM, *self.methods]:
            yield f"the align settings are for {config.align.method}, which study.methods lacks"
        if config.train.strategy not in (None, "ddp"):
            yield f"remove train.strategy={config.train.strategy}: each run uses one device"
        cohort = Cohort(config.data.path)
        exclude_short_histories(cohort, config.data.min_visits)
        apply_visit_settings(cohort, config.data)
        is_scored = cohort.has_label & (cohort.split_indices >= 0)
        unlabelled_folds = [
            fold for fold in self.folds if not is_scored[cohort.fold_indices == fold].any()
        ]
        if unlabelled_folds:
            yield f"the folds {unlabelled_folds} have no labelled patient. Pack with fewer --folds."
        if self.output_directory.is_file() or (self.output_directory / "config.yaml").exists():
            yield f"{self.output_directory} is in use, and not by a study. Choose another out=."
        elif unrelated_path := self._find_unrelated_file():
            yield f"{unrelated_path} exists, and no study wrote it. Choose another out=."

    def _find_unrelated_file(self) -> Path | None:
        """Return a file that the study would replace, and that no study wrote.

        A study writes its fingerprints first, so any output that exists without them is unrelated.
        """
        if not self.fingerprints_path.exists():
            output_paths = (self.config_path, self.results_path, self.report_path)
            return next((path for path in output_paths if path.exists()), None)
        is_valid = re.fullmatch(rb'\[("[0-9a-f]{64}"(, )?)+\]', self.fingerprints_path.read_bytes())
        return None if is_valid else self.fingerprints_path

    def _find_resume_conflicts(self, cohorts: Sequence[Cohort]) -> Iterator[str]:
        """Yield each difference from the saved study that would change its finished runs."""
        if not self.config_path.exists():
            return
        saved_config = load_config(self.config_path)
        yield from find_result_affecting_changes(saved_config, self.config, ignored_keys=())
        if json.loads(self.fingerprints_path.read_bytes()) != self._compute_fingerprints(cohorts):
            yield (
                "a cohort's images, labels, times or split changed, or a backbone's file or the "
                "init weights changed"
            )

    def _compute_fingerprints(self, cohorts: Sequence[Cohort]) -> list[str]:
        """Return the fingerprint of each cohort, and the SHA-256 of each initial weights file."""
        weights_paths = {
            source.weights_path
            for fold in self.folds
            for source in resolve_init_sources(self.build_fold_config(fold))
        }
        weights_paths.update(list_encoder_files(self.config))
        weights_hashes = list(map(compute_sha256, sorted(weights_paths)))
        return [cohort.fingerprint for cohort in cohorts] + weights_hashes


def _check_init_selection(fold_config: Config, cohort: Cohort) -> None:
    """Raise if validation on the held-out fold's images or patients selected the `init` weights."""
    fold = fold_config.data.fold
    for source in resolve_init_sources(fold_config):
        validation_checksums = source.load_image_provenance().validation_checksums
        if np.isin(cohort.get_split_checksums("val"), validation_checksums).any():
            raise TrajdistError(
                f"{source.weights_path} was selected by its score on fold {fold}. Set "
                f"init.{source.branch} to the model.safetensors in the same directory."
            )
    finder = OverlapFinder(cohort, ["val"], fold_config.data.cohort_paths)
    exposures = collect_external_exposures(fold_config, [cohort])
    overlap = finder.find_overlap(exposure for exposure in exposures if exposure.role == "selected")
    raise_if_errors(f"the init weights were selected on fold {fold}", overlap.errors)
