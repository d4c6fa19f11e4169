"""Each task's metrics, against scikit-learn's or scikit-survival's."""

import numpy as np
import pytest
from sklearn import metrics as sk
from sksurv.metrics import brier_score, concordance_index_censored
from sksurv.util import Surv

from trajdist.cohort.target import TargetSpec
from trajdist.registry import TASKS
from trajdist.tasks.weighted_metrics import RankingMetrics


def compute_metrics(task_name, labels, outputs, classes=(), fitted=()):
    labels = np.float32(labels).reshape(len(labels), -1)
    task = TASKS[task_name](TargetSpec(task_name, list(classes)), fitted)
    return task.compute_metrics(labels, np.array(outputs))


@pytest.mark.parametrize(("task", "classes"), [("binary", "ab"), ("multiclass", "abcd")])
def test_classification_metrics_match_sklearn_and_ignore_missing_labels(task, classes):
    rng, class_count = np.random.default_rng(0), len(classes)
    labels = rng.integers(class_count, size=200)
    scores = rng.dirichlet(np.ones(class_count), 200)
    ranking_scores = scores[:, 1] if class_count == 2 else scores
    predicted_classes = scores.argmax(axis=1)
    assert compute_metrics(task, [*labels, np.nan], [*scores, scores[0]], classes) == pytest.approx(
        {
            "labelled": 200,
            "auroc": sk.roc_auc_score(labels, ranking_scores, multi_class="ovr"),
            "average_precision": sk.average_precision_score(labels, ranking_scores),
            "balanced_accuracy": sk.balanced_accuracy_score(labels, predicted_classes),
            "accuracy": sk.accuracy_score(labels, predicted_classes),
            "f1": sk.f1_score(
                labels, predicted_classes, average="binary" if class_count == 2 else "macro"
            ),
            "brier": sk.brier_score_loss(labels, ranking_scores),
            "log_loss": sk.log_loss(labels, scores),
        }
    )


def test_macro_auroc_excludes_findings_where_it_is_undefined():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(100, 4)).astype(np.float32)
    scores = rng.random((100, 4))
    labels[:10, 0], labels[:, 2], labels[:, 3] = np.nan, 0, np.nan
    metrics = compute_metrics("multilabel", labels, scores, "abcd")
    auroc_a = sk.roc_auc_score(labels[10:, 0], scores[10:, 0])
    auroc_b = sk.roc_auc_score(labels[:, 1], scores[:, 1])
    actual = [metrics[name] for name in ("auroc", "auroc/a", "auroc/b")]
    assert actual == pytest.approx([(auroc_a + auroc_b) / 2, auroc_a, auroc_b])
    assert metrics["auroc/c"] is metrics["auroc/d"] is None


def test_ordinal_distances_include_absent_grades():
    metrics = compute_metrics("ordinal", [0, 0, 1, 4], np.eye(5)[[0, 1, 1, 1]], "01234")
    chance_error = np.square(np.subtract.outer([0, 0, 1, 4], [0, 1, 1, 1])).mean()
    assert metrics["quadratic_kappa"] == pytest.approx(1 - (1 + 9) / 4 / chance_error)
    assert metrics["mae"] == 1


def test_regression_metrics_match_sklearn():
    labels, predictions = np.random.default_rng(0).normal(size=(2, 50, 1)).astype(np.float32)
    assert compute_metrics("regression", labels, predictions.astype(float)) == pytest.approx(
        {
            "labelled": 50,
            "mae": sk.mean_absolute_error(labels, predictions),
            "r2": sk.r2_score(labels, predictions),
            "rmse": sk.root_mean_squared_error(labels, predictions),
        }
    )


@pytest.mark.parametrize("seed", range(3))
def test_survival_metrics_with_tied_times_match_sksurv(seed):
    rng, ends = np.random.default_rng(seed), [3.0, 8.0, 12.0, 99.0]
    has_event, times = rng.random(300) < 0.6, rng.integers(1, 20, 300).astype(float)
    risks = np.sort(rng.integers(1, 8, (300, 4)) / 8, axis=1)
    metrics = compute_metrics("survival", np.column_stack([has_event, times]), risks, fitted=ends)
    # scikit-survival weights an event by 1/G(t). Delaying each censoring makes that 1/G(t−).
    outcomes = Surv.from_arrays(has_event, times + 0.25 * ~has_event)
    _, brier_scores = brier_score(outcomes, outcomes, 1 - risks[:, :3], np.add(ends[:3], 0.5))
    assert metrics["brier"] == pytest.approx(brier_scores.mean())
    expected, *_ = concordance_index_censored(has_event, times, risks @ np.diff(ends, prepend=0))
    assert metrics["concordance"] == pytest.approx(expected)


def test_brier_score_with_whole_year_times_matches_uncensored_truth():
    rng, ends = np.random.default_rng(0), np.array([1.0, 2, 3, 4])
    hazards = rng.uniform(0.05, 0.3, 40_000)
    event_times, censoring_times = rng.geometric(hazards), rng.geometric(0.25, len(hazards))
    labels = np.column_stack([event_times <= censoring_times, event_times.clip(0, censoring_times)])
    true_risks, scores = 1 - (1 - hazards[:, None]) ** ends, {}
    for factor in (0.8, 1, 1.25):
        risks = factor * true_risks
        scores[factor] = compute_metrics("survival", labels, risks, fitted=ends)["brier"]
        expected = np.square((event_times[:, None] <= ends) - risks).mean()
        assert scores[factor] == pytest.approx(expected, abs=0.003)
    assert min(scores, key=scores.get) == 1


@pytest.mark.parametrize(
    ("task", "labels", "outputs", "undefined"),
    [
        ("binary", [1, 1], [[0.2, 0.8]] * 2, "auroc average_precision balanced_accuracy f1"),
        (
            "ordinal",
            [1],
            [[0.2, 0.8]],
            "quadratic_kappa auroc average_precision balanced_accuracy f1",
        ),
        ("regression", [3, 3], [[1.0], [2.0]], "r2"),
        ("survival", [[0, 1], [0, 2]], [[0.1, 0.2]] * 2, "concordance brier log_loss"),
        ("survival", [[0, 1], [0, 4]], [[0.1, 0.2]] * 2, "concordance brier"),
        ("survival", [[np.nan] * 2], [[0.1, 0.2]], "concordance brier log_loss"),
    ],
)
def test_undefined_metrics_are_none(task, labels, outputs, undefined):
    metrics = compute_metrics(task, labels, outputs, "ab", fitted=[5, 9])
    assert [name for name, value in metrics.items() if value is None] == undefined.split()


@pytest.mark.parametrize("level_count", [1, 5, 150])
def test_weighted_ranking_metrics_with_ties_match_sklearn(level_count):
    rng = np.random.default_rng(0)
    is_positive, mask = rng.random((2, 300)) < [[0.3], [0.9]]
    scores, weights = rng.integers(level_count, size=300), rng.integers(4, size=(300, 3))
    ranking = RankingMetrics(is_positive, scores, mask)
    for actual, reference in [
        (ranking.compute_auroc(np.float32(weights)), sk.roc_auc_score),
        (ranking.compute_average_precision(np.float32(weights)), sk.average_precision_score),
    ]:
        expected = [
            reference(is_positive[mask], scores[mask], sample_weight=column)
            for column in weights[mask].T
        ]
        np.testing.assert_allclose(actual, expected, rtol=1e-12)
