"""The `study` command, as an experiment for the runner."""

import json
from typing import Any, override

from trajdist.cohort.reader import Cohort
from trajdist.config.schema import Config
from trajdist.distributed.runtime import Runtime
from trajdist.experiments.design import StudyDesign, StudyRun
from trajdist.experiments.features import StudyFeatures
from trajdist.experiments.report import build_gains_table, format_summary, write_study_report
from trajdist.experiments.results import compute_study_results
from trajdist.experiments.runner import Experiment
from trajdist.experiments.runs import execute_run
from trajdist.utils.files import write_text
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)


class Study(Experiment[StudyRun]):
    """The runs of `StudyDesign(config)`, whose results are study.json and study.html."""

    command = "study"
    run_noun = "run"

    def __init__(self, config: Config) -> None:
        self.configs = [config]
        self.design = StudyDesign(config)
        self._cohorts: list[Cohort] = []
        self._features: StudyFeatures | None = None

    @property
    @override
    def runs(self) -> list[StudyRun]:
        return self.design.runs

    @property
    @override
    def uses_cached_features(self) -> bool:
        return self.design.is_frozen

    @override
    def validate_setup(self, download: bool = True) -> None:
        self._cohorts = self.design.validate_setup(download)

    @override
    def save_metadata(self) -> None:
        self.design.save_metadata(self._cohorts)

    @override
    def list_unfinished_runs(self) -> list[StudyRun]:
        return self.design.list_unfinished_runs()

    @override
    def prepare_workers(self, runtime: Runtime) -> list[str]:
        # Fill the feature cache now, while this process can use all cores.
        self._open_features(runtime).open_run_data(self.design.build_fold_config(0))
        return [str(self.design.config_path)]

    @override
    def execute_run(self, run: StudyRun, runtime: Runtime) -> None:
        execute_run(self._open_features(runtime), run)

    @override
    def report_results(self, runtime: Runtime) -> dict[str, Any]:
        design = self.design
        results = compute_study_results(self._open_features(runtime))
        write_text(design.results_path, json.dumps(results, indent=2) + "\n")
        write_study_report(design.report_path, results)
        headline, *details = format_summary(results)
        gains_table = build_gains_table(results).to_string()
        logger.info("\n".join(["", gains_table, "", f"{headline}.", *details]))
        logger.info(f"The report is {design.report_path}")
        return results

    def _open_features(self, runtime: Runtime) -> StudyFeatures:
        """Return the feature source, which the first call creates and all runs then share."""
        self._features = self._features or StudyFeatures(self.design, runtime)
        return self._features
