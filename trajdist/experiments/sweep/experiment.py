"""The `sweep` command, as an experiment for the runner."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, override

from trajdist.artifacts.feature_cache import open_feature_caches
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.config.schema import Config
from trajdist.distributed.runtime import Runtime
from trajdist.errors import TrajdistError
from trajdist.experiments.runner import Experiment
from trajdist.experiments.sweep.checks import (
    TrialChecker,
    build_frozen_model,
    serialize_model_settings,
)
from trajdist.experiments.sweep.directory import SweepDirectory, Trial, TrialIndex
from trajdist.experiments.sweep.grid import Grid, format_point, select_values
from trajdist.experiments.sweep.hparams import delete_hparams_session, write_hparams_session
from trajdist.experiments.sweep.results import (
    build_trial_table,
    compute_sweep_results,
    format_summary,
)
from trajdist.experiments.sweep.trials import (
    delete_checkpoints,
    execute_trial,
    get_outcome_path,
    read_outcome,
)
from trajdist.registry import import_plugins
from trajdist.training.cached_features import attach_cached_features
from trajdist.training.setup import open_training_data
from trajdist.utils.files import write_csv, write_text
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)


class Sweep(Experiment[Trial]):
    """The trials of `grid`, whose results are sweep.json, sweep.csv and links to the best runs.

    Args:
        grid: The sweep's settings. Its `plugins` are imported.

    Attributes:
        trials: The trial of each grid point, in the grid's order. `validate_setup` sets it.
    """

    command = "sweep"
    run_noun = "trial"

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.configs = grid.build_configs()
        self.directory = SweepDirectory(self.configs[0].out)
        self.trials: list[Trial] = []
        self._stored_names: list[str] = []
        self._checker = TrialChecker()
        import_plugins(self.configs[0].plugins)

    @property
    @override
    def runs(self) -> list[Trial]:
        # In the order of addition, the new trials of a grown grid spread evenly over the parts.
        return sorted(self.trials, key=lambda trial: self._stored_names.index(trial.name))

    @property
    @override
    def uses_cached_features(self) -> bool:
        configs = map(self._apply_feature_cache, self.list_unfinished_runs())
        return all(config.data.feature_cache for config in configs)

    @override
    def validate_setup(self, download: bool = True) -> None:
        # Stored trials passed these checks before, and each task of an array would repeat them.
        checked_names = set(self.directory.read_index().trials)
        self._assign_trials()
        for trial in self.trials:
            if trial.name not in checked_names:
                with self._name_point_in_errors(trial.config):
                    self._checker.check_trial(trial.config, download)

    @override
    def save_metadata(self) -> None:
        self.directory.write_index(self._assign_trials())  # another part may have added trials

    @override
    def list_unfinished_runs(self) -> list[Trial]:
        return [trial for trial in self.runs if not get_outcome_path(trial.config).exists()]

    @override
    def prepare_workers(self, runtime: Runtime) -> list[str]:
        # Fill the feature cache now, while this process can use all cores.
        configs = map(self._apply_feature_cache, self.list_unfinished_runs())
        for config in {serialize_model_settings(config): config for config in configs}.values():
            if config.data.feature_cache:
                training_data = open_training_data(config)
                model = build_frozen_model(config, training_data).to(runtime.device)
                caches = open_feature_caches(config.data.feature_cache, model, runtime.uses_bf16)
                attach_cached_features(training_data, caches)
        write_text(self.directory.worker_config_path, self.grid.format_base_settings())
        return [str(self.directory.worker_config_path), *self.grid.format_axis_arguments()]

    @override
    def execute_run(self, run: Trial, runtime: Runtime) -> None:
        outcome = execute_trial(self._apply_feature_cache(run))
        if outcome.error:
            logger.warning(f"the trial {run.name} diverged: {outcome.error}.")
        write_hparams_session(self.directory.hparams_directory, run, outcome, self.trials)

    @override
    def report_results(self, runtime: Runtime) -> dict[str, Any]:
        directory = self.directory
        outcomes = [read_outcome(trial.config) for trial in self.trials]
        results = compute_sweep_results(self.trials, outcomes)
        write_text(directory.results_path, json.dumps(results, indent=2) + "\n")
        write_csv(directory.table_path, build_trial_table(results))
        for trial, outcome in zip(self.trials, outcomes, strict=True):
            delete_checkpoints(trial.config)  # the process that trained it may have been killed
            write_hparams_session(directory.hparams_directory, trial, outcome, self.trials)
        omitted_names = set(self._stored_names) - {trial.name for trial in self.trials}
        for name in omitted_names:
            delete_hparams_session(directory.hparams_directory, name)
        selected_names = results["best"]["trials"] if results["best"] else []
        directory.link_selected_trials(selected_names)
        logger.info("\n".join(format_summary(results, directory)))
        if omitted_names:
            logger.info(
                f"Earlier trials outside this grid, which are kept but not ranked: "
                f"{len(omitted_names)}"
            )
        self._check_selection(selected_names)
        return results

    def _assign_trials(self) -> TrialIndex:
        """Set `trials` from the stored index, and return that index with the new trials added."""
        index = self.directory.read_index()
        points = []
        for config in self.configs:
            with self._name_point_in_errors(config):
                points.append((config, self._checker.compute_fingerprints(config)))
        self.trials = self.directory.assign_trials(index, self.grid, points)
        self._stored_names = list(index.trials)
        return index

    def _apply_feature_cache(self, trial: Trial) -> Config:
        """Return the trial's config, with the sweep's feature cache if it has none and could."""
        config = trial.config
        if config.data.feature_cache or not config.train.freeze:
            return config
        if not self._checker.check_trial(config):
            return config
        data = config.data.model_copy(update={"feature_cache": self.directory.features_directory})
        return config.model_copy(update={"data": data})

    def _check_selection(self, selected_names: list[str]) -> None:
        """Raise unless trials were selected, and all of them still have their best weights."""
        if not selected_names:
            raise TrajdistError(
                "no settings were selected, because each has a diverged trial. Add lower values "
                "of train.lr to the grid."
            )
        for name in selected_names:
            run_directory = RunDirectory(self.directory.trials_directory / name)
            if not run_directory.best_weights_path.exists():
                raise TrajdistError(
                    f"the selected trial has no {run_directory.best_weights_path.name}. Remove "
                    f"{run_directory.path} to train it again."
                )

    @contextmanager
    def _name_point_in_errors(self, config: Config) -> Iterator[None]:
        """Prefix a `TrajdistError` of the block with the grid point of `config`."""
        try:
            yield
        except TrajdistError as error:
            point = select_values(config.model_dump(mode="json"), self.grid.axes)
            raise TrajdistError(f"at the grid point {format_point(point)}, {error}") from None
