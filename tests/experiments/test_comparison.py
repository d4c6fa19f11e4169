"""Study verdicts on simulated predictions with known effect sizes."""

import numpy as np
import pytest

from trajdist.experiments.comparison import (
    compute_bootstrap_scores,
    determine_verdict,
    estimate_gain,
)
from trajdist.metrics import bootstrap
from trajdist.tasks.weighted_metrics import RankingMetrics

FOLD_COUNT, SEED_COUNT, PATIENT_COUNT, ARM_COUNT = 3, 2, 40, 5


def simulate_gains(seed, effect_sizes, seed_noise):
    """Return the gains of the first of three arms over the others, with 3 images per patient."""
    generator, scores = np.random.default_rng(seed), []
    for fold in range(FOLD_COUNT):
        patients = np.arange(PATIENT_COUNT).repeat(3)
        labels = patients % 2 == 0
        shared_noise = generator.normal(size=PATIENT_COUNT)[patients] + generator.normal(
            size=len(patients)
        )
        statistics = []
        for effect_size in effect_sizes:
            arm_noise = generator.normal(0, 0.3, PATIENT_COUNT)[patients]
            for _ in range(SEED_COUNT):
                signal = labels * (effect_size + generator.normal(0, seed_noise))
                noise = shared_noise + arm_noise + generator.normal(0, 0.2, len(patients))
                statistics.append(RankingMetrics(labels, signal + noise).compute_auroc)
        scores.append(
            compute_bootstrap_scores(statistics, patients, fold).reshape(3, SEED_COUNT, -1)
        )
    aligned, *others = np.stack(scores, axis=1)
    return [
        estimate_gain(aligned - other, ARM_COUNT, FOLD_COUNT * PATIENT_COUNT) for other in others
    ]


@pytest.fixture(autouse=True)
def reduce_resample_count(monkeypatch):
    monkeypatch.setattr(bootstrap, "RESAMPLE_COUNT", 200)


@pytest.mark.slow
@pytest.mark.parametrize("seed_noise", [0.05, 0.6])
def test_false_positive_rate_is_controlled(seed_noise):
    simulations = [simulate_gains(seed, [1.5] * 3, seed_noise) for seed in range(200)]
    false_positive_count = sum(determine_verdict(*gains) == "helped" for gains in simulations)
    miss_count = sum(not gain.lower_bound <= 0 <= gain.upper_bound for gain, _ in simulations)
    print(f"false positives: {false_positive_count}; intervals that exclude zero: {miss_count}")
    assert false_positive_count <= 0.05 * 200
    assert miss_count <= 0.025 * 200  # the nominal rate is 1%, corrected for five arms


@pytest.mark.parametrize(
    ("effect_sizes", "expected"),
    [([2.5, 1, 1], "helped"), ([2.5, 1, 2.5], "cannot tell"), ([1, 2.5, 1], "hurt")],
)
def test_true_gain_is_detected_only_if_it_exceeds_the_control(effect_sizes, expected):
    assert {determine_verdict(*simulate_gains(seed, effect_sizes, 0.1)) for seed in range(5)} == {
        expected
    }


def test_folds_with_an_undefined_metric_are_excluded():
    differences = np.stack([np.full((2, 9), 0.1), np.full((2, 9), np.nan)])
    assert estimate_gain(differences, 1, 10) == pytest.approx((0.1, 0.1, 0.1))
    assert estimate_gain(differences[1:], 1, 10) is None
    assert determine_verdict(None, None) == "cannot tell"
