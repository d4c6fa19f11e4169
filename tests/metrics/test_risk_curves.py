import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import logit
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix
from statsmodels.duration.survfunc import SurvfuncRight

from trajdist.cohort.target import TargetSpec
from trajdist.metrics import risk_curves
from trajdist.metrics.classes import compute_calibration_lines
from trajdist.metrics.populations import Population
from trajdist.registry import TASKS


def test_binary_curves_match_scikit_learn():
    generator = np.random.default_rng(0)
    probabilities = generator.random(500)
    probabilities[0] = 0.3  # a probability that equals a threshold is a positive prediction
    labels = np.float32(generator.random(500) < probabilities**2)
    outputs = np.column_stack([1 - probabilities, probabilities])
    task = TASKS["binary"](TargetSpec("binary", ["0", "1"]))
    population = Population(np.arange(500), labels[:, None], outputs)
    (problem,) = risk_curves.build_risk_problems(task, population).values()

    curve = risk_curves.compute_calibration_curve(problem)
    expected_curve = calibration_curve(labels, probabilities, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(curve[["observed", "predicted"]].T, expected_curve)
    benefits = risk_curves.compute_net_benefit(problem)
    treat_all_benefits = risk_curves.compute_treat_all_benefit(problem.prevalence)
    for threshold in (0.001, 0.3, 0.75):
        (index,) = np.flatnonzero(threshold == risk_curves.DECISION_THRESHOLDS)
        (_, false_positives), (_, true_positives) = confusion_matrix(
            labels, probabilities >= threshold, normalize="all"
        )
        odds = threshold / (1 - threshold)
        assert benefits[index] == pytest.approx(true_positives - odds * false_positives)
        expected = labels.mean() - odds * (1 - labels.mean())
        assert treat_all_benefits[index] == pytest.approx(expected, abs=1e-6)


def test_observed_survival_risk_matches_statsmodels():
    generator = np.random.default_rng(0)
    labels = np.float32(generator.integers([0, 1], [2, 9], (200, 2)))
    task = TASKS["survival"](TargetSpec("survival", ["censored", "event"]), [2, 4, 6])
    outputs = task.compute_calibrated_outputs(generator.normal(size=(200, 3)))
    problems = risk_curves.build_risk_problems(task, Population(np.arange(200), labels, outputs))
    assert list(problems) == ["risk_by_4"]
    estimator = SurvfuncRight(labels[:80, 1], labels[:80, 0])
    expected = 1 - estimator.surv_prob[estimator.surv_times <= 4][-1]
    assert problems["risk_by_4"].compute_observed_risk(np.arange(80)) == pytest.approx(expected)
    np.testing.assert_array_equal(problems["risk_by_4"].probabilities, outputs[:, 1])


@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_survival_calibration_matches_a_weighted_regression_in_statsmodels():
    generator = np.random.default_rng(0)
    hazards = np.exp(generator.normal(-1.5, 1, 4000))
    event_times = np.ceil(generator.exponential(1 / hazards))
    censoring_times = generator.integers(1, 9, 4000)
    has_event, times = event_times <= censoring_times, np.minimum(event_times, censoring_times)
    risks = -np.expm1(-hazards[:, None] * [2, 4, 6])
    task = TASKS["survival"](TargetSpec("survival", ["censored", "event"]), [2, 4, 6])
    population = Population(np.arange(4000), np.float32([has_event, times]).T, risks)
    patients = generator.integers(500, size=4000)
    line = compute_calibration_lines(task, population, patients)["risk_by_4"]

    # An event at time t precedes the censorings at t, so it moves by half a step.
    censoring = SurvfuncRight(times - has_event / 2, ~has_event)
    indices = np.searchsorted(censoring.surv_times, np.minimum(times, 4.5))
    weights = 1 / np.r_[1, censoring.surv_prob][indices]
    is_known = has_event | (times > 4)
    design = sm.add_constant(logit(risks[is_known, 1]))
    model = sm.GLM(
        1.0 * (times[is_known] <= 4), design, sm.families.Binomial(), var_weights=weights[is_known]
    )
    fit = model.fit(cov_type="cluster", cov_kwds={"groups": patients[is_known]}, use_t=True)
    assert line["slope"]["value"] == pytest.approx(fit.params[-1], rel=1e-6)
    assert line["slope"]["interval"] == pytest.approx(fit.conf_int()[-1], rel=1e-5)
    for name, true_value in {"intercept": 0, "slope": 1}.items():
        assert line[name]["interval"][0] < true_value < line[name]["interval"][1]


@pytest.mark.parametrize(
    ("max_time", "expected_names"), [(9, ["risk_by_4"]), (4, ["risk_by_2"]), (2, [])]
)
def test_survival_risks_are_assessed_only_within_the_follow_up(max_time, expected_names):
    generator = np.random.default_rng(0)
    labels = np.float32(generator.integers([0, 1], [2, max_time + 1], (200, 2)))
    labels[:9, 1] = 20  # too few to estimate a risk at a later time
    task = TASKS["survival"](TargetSpec("survival", ["censored", "event"]), [2, 4, 6])
    outputs = task.compute_calibrated_outputs(generator.normal(size=(200, 3)))
    population = Population(np.arange(200), labels, outputs)
    assert list(risk_curves.build_risk_problems(task, population)) == expected_names
    assert list(compute_calibration_lines(task, population, np.arange(200))) == expected_names
