"""Measure what histories are worth on ChestX-ray14, and write the table of docs/history.md.

    python benchmarks/history Data_Entry_2017_v2020.csv test_list.txt IMAGES DIRECTORY

An interrupted benchmark resumes, so use a new DIRECTORY after changing a setting.
`--split val` scores the patients that the settings were tuned on, instead of the official test
patients. The exit status is 1 if a target is missed.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
import torch
from four_visits import IMAGE_SIZE, VISIT_COUNT, pack_four_visit_cohort
from linear import POOLED_RIDGE_ARM, RIDGE_ARM, Array, predict_linear_arms
from runs import (
    DRAW_COUNT,
    HISTORY_ARM,
    NO_HISTORY_ARM,
    RECOMMENDED_CONFIG_PATH,
    SELF_PAIRED_ARM,
    Run,
    Setting,
    build_overrides,
    execute_run,
)

from trajdist.artifacts.feature_cache import FeatureCache
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import is_labelled
from trajdist.config.loading import load_config
from trajdist.experiments.comparison import compute_bootstrap_scores, estimate_gain
from trajdist.experiments.label_curve import find_label_equivalence
from trajdist.models.encoders.backbone import Backbone
from trajdist.reporting.figures import plot_label_curves
from trajdist.tasks.weighted_metrics import (
    MetricFunction,
    RankingMetrics,
    build_macro_average,
)
from trajdist.training.setup import open_training_data

MIN_GAINS = {
    Setting("diagnosis", 200): 0.035,
    Setting("diagnosis", 1000): 0.025,
    Setting("prognosis", 200): 0.025,
}
CURVE_COUNTS = [200, 500, 1000, 2000, 4000]
BASELINE_ARMS = [NO_HISTORY_ARM, SELF_PAIRED_ARM, RIDGE_ARM, POOLED_RIDGE_ARM]
MAX_BASELINE_DEFICIT = 0.005


class HistoryBenchmark:
    """The runs in `directory`, and their scores on `split`."""

    def __init__(self, directory: Path, split: str) -> None:
        self.directory, self.split = directory, split
        self.arms_by_setting = {
            Setting(task, count): [HISTORY_ARM] * (task == "diagnosis")
            for task in ("diagnosis", "prognosis")
            for count in CURVE_COUNTS
        } | {setting: [NO_HISTORY_ARM, SELF_PAIRED_ARM, HISTORY_ARM] for setting in MIN_GAINS}
        self.features = self._load_features()

    def execute_unfinished_runs(self, worker_count: int) -> None:
        """Train and evaluate each run that has no scores yet, with one thread per worker."""
        runs = [
            Run(setting, arm, draw)
            for draw in range(DRAW_COUNT)
            for setting, arms in self.arms_by_setting.items()
            for arm in arms
        ]
        runs = [run for run in runs if not run.get_scores_path(self.directory, self.split).exists()]
        with ProcessPoolExecutor(worker_count, None, torch.set_num_threads, (1,)) as pool:
            list(pool.map(partial(execute_run, self.directory, self.split), runs))

    def score_setting(self, setting: Setting) -> dict[str, Array]:
        """Return each arm's AUROC [draws, 1 + resamples], on shared resamples of the patients."""
        cohorts = [self._open_cohort(setting, draw) for draw in range(DRAW_COUNT)]
        score_validation = partial(compute_auroc, cohorts[0], "val")
        predictions = predict_linear_arms(self.features, cohorts, self.split, score_validation)
        for arm in self.arms_by_setting[setting]:
            predictions[arm] = self._load_run_arrays(setting, arm, "scores")
        cohort = cohorts[0]
        patients = cohort.patient_indices[cohort.get_split_row_mask(self.split)]
        return {
            arm: compute_bootstrap_scores(
                [build_auroc_function(cohort, self.split, scores) for scores in draws], patients, 0
            )
            for arm, draws in predictions.items()
        }

    def compare_teacher(self, arm: str) -> tuple[float, float]:
        """Return the prognostic AUROC of an arm's trajectory branch, and of its last image."""
        setting = Setting("prognosis", 200)
        cohort = self._open_cohort(setting, 0)
        last_image_scores = np.roll(
            self._load_run_arrays(setting, arm, "scores"), 1 - VISIT_COUNT, 1
        )
        last_image_auroc = fmean(
            compute_auroc(cohort, self.split, scores) for scores in last_image_scores
        )
        return fmean(self._load_run_arrays(setting, arm, "teacher_auroc")), last_image_auroc

    def _load_run_arrays(self, setting: Setting, arm: str, name: str) -> Array:
        runs = [Run(setting, arm, draw) for draw in range(DRAW_COUNT)]
        return np.array(
            [np.load(run.get_scores_path(self.directory, self.split))[name] for run in runs]
        )

    def _open_cohort(self, setting: Setting, draw: int) -> Cohort:
        overrides = build_overrides(self.directory, setting, draw)
        config = load_config(RECOMMENDED_CONFIG_PATH, overrides)
        return open_training_data(config).main_cohort

    def _load_features(self) -> Array:
        """Return every image's features, and compute those that are not cached."""
        cohort = Cohort(self.directory / "cohort")
        config = load_config(RECOMMENDED_CONFIG_PATH, {"data.path": cohort.location})
        backbone = Backbone(config.snapshot, IMAGE_SIZE, download_weights=True)
        backbone.to("cuda" if torch.cuda.is_available() else "cpu")
        cache = FeatureCache(self.directory / "features", backbone, IMAGE_SIZE, use_bf16=False)
        cache.add_missing_features(cohort, np.arange(len(cohort.checksums)))
        return cache.read_features(cohort.checksums).astype(float)


def build_auroc_function(cohort: Cohort, split: str, scores: Array) -> MetricFunction:
    """Return the mean AUROC of `scores` [rows of `split`, findings], as a function of weights."""
    labels = cohort.labels[cohort.get_split_row_mask(split)]
    has_label = is_labelled(labels)
    functions = [
        RankingMetrics(column > 0, column_scores, has_label).compute_auroc
        for column, column_scores in zip(labels.T, scores.T, strict=True)
    ]
    return build_macro_average(functions, len(labels))


def compute_auroc(cohort: Cohort, split: str, scores: Array) -> float:
    """Evaluate `build_auroc_function` with equal weights."""
    return float(build_auroc_function(cohort, split, scores)(np.ones((len(scores), 1)))[0])


def report_setting(setting: Setting, aurocs: dict[str, Array], patient_count: int) -> bool:
    """Print the gain of history over the best arm without it. Return whether it is on target."""
    means = {arm: values[:, 0].mean() for arm, values in aurocs.items()}
    best_arm = max(BASELINE_ARMS, key=means.__getitem__)
    for arm in dict.fromkeys([best_arm, RIDGE_ARM, NO_HISTORY_ARM]):
        gain = estimate_gain((aurocs[HISTORY_ARM] - aurocs[arm])[None], 1, patient_count)
        assert gain
        print("{} {}: history over {}: {:+.3f} ({:+.3f} to {:+.3f})".format(*setting, arm, *gain))
    deficit = means[RIDGE_ARM] - max(means[NO_HISTORY_ARM], means[SELF_PAIRED_ARM])
    print(f"  trajdist without history, minus ridge: {-deficit:+.4f}")
    is_gain_met = means[HISTORY_ARM] - means[best_arm] >= MIN_GAINS[setting]
    return bool(is_gain_met and deficit <= MAX_BASELINE_DEFICIT)


def report_curves(table: pd.DataFrame, figure_path: Path) -> None:
    """Print how many labels each gain is worth to the arms without history, and plot the curves."""
    baselines = {
        "the best arm without history": table[BASELINE_ARMS].max(axis=1),
        RIDGE_ARM: table[RIDGE_ARM],
    }
    for (task, count), (name, baseline) in product(MIN_GAINS, baselines.items()):
        history_scores = list(table[HISTORY_ARM][task])
        equivalence = find_label_equivalence(
            CURVE_COUNTS, list(baseline[task]), history_scores, CURVE_COUNTS.index(count)
        )
        print(f"{task} {count}, against {name}: {equivalence}")
    curves = {
        "no history: tuned ridge regression": list(table[RIDGE_ARM]["diagnosis"]),
        "no history: the same, with findings pooled": list(table[POOLED_RIDGE_ARM]["diagnosis"]),
        "with history (configs/recommended.yaml)": list(table[HISTORY_ARM]["diagnosis"]),
    }
    figure = plot_label_curves(CURVE_COUNTS, curves, "mean AUROC of 11 findings")
    figure.savefig(figure_path, dpi=110)


def main() -> None:
    """Pack the cohort, execute the runs, and print the results."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("table", "test_list", "images", "directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    arguments = parser.parse_args()
    directory = arguments.directory.resolve()
    if not (directory / "cohort").exists():
        pack_four_visit_cohort(
            arguments.table, arguments.test_list, arguments.images, directory / "cohort"
        )
    benchmark = HistoryBenchmark(directory, arguments.split)
    benchmark.execute_unfinished_runs(arguments.workers)

    aurocs = {setting: benchmark.score_setting(setting) for setting in benchmark.arms_by_setting}
    table = pd.DataFrame(
        {
            tuple(setting): {arm: values[:, 0].mean() for arm, values in arms.items()}
            for setting, arms in aurocs.items()
        }
    ).T
    print(table.to_string(float_format="%.4f", na_rep=""))
    patient_count = len(Cohort(directory / "cohort").get_split_patients(arguments.split))
    targets_met = [report_setting(setting, aurocs[setting], patient_count) for setting in MIN_GAINS]
    for arm in (SELF_PAIRED_ARM, HISTORY_ARM):
        teacher_auroc, last_image_auroc = benchmark.compare_teacher(arm)
        print(f"{arm}: teacher {teacher_auroc:.3f}, last image alone {last_image_auroc:.3f}")
    targets_met.append(teacher_auroc >= last_image_auroc)
    report_curves(table, directory / f"{arguments.split}.png")
    sys.exit(not all(targets_met))


if __name__ == "__main__":
    main()
