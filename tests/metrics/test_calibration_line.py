import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit

from trajdist.metrics.calibration_line import fit_linear_calibration, fit_logistic_calibration
from trajdist.tasks.base import BinaryProblem


def assert_matches_statsmodels(estimate, model, patients):
    fit = model.fit(cov_type="cluster", cov_kwds={"groups": patients}, use_t=True)
    assert estimate["value"] == pytest.approx(fit.params[-1], rel=1e-6)
    assert estimate["interval"] == pytest.approx(fit.conf_int()[-1], rel=1e-5)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (3, -2), (0.05, 6), (-1, 0)])
def test_logistic_calibration_matches_statsmodels(scale, shift):
    generator = np.random.default_rng(0)
    patients = generator.integers(60, size=400)
    true_log_odds = generator.normal(size=60)[patients] + generator.normal(size=400)
    labels = 1.0 * (generator.random(400) < expit(true_log_odds))
    log_odds = scale * true_log_odds + shift
    labels[:20] = np.nan
    line = fit_logistic_calibration(BinaryProblem(labels, expit(log_odds)), patients)

    labels, log_odds, patients = labels[20:], log_odds[20:], patients[20:]
    family = sm.families.Binomial()
    intercept_model = sm.GLM(labels, np.ones((380, 1)), family, offset=log_odds)
    assert_matches_statsmodels(line["intercept"], intercept_model, patients)
    slope_model = sm.GLM(labels, sm.add_constant(log_odds), family)
    assert_matches_statsmodels(line["slope"], slope_model, patients)


def test_linear_calibration_matches_statsmodels():
    generator = np.random.default_rng(0)
    patients = generator.integers(30, size=200)
    predictions = generator.normal(1000, 5, 200)
    labels = 0.7 * predictions + generator.normal(size=30)[patients]
    line = fit_linear_calibration(labels, predictions, patients)
    intercept_model = sm.OLS(labels - predictions, np.ones((200, 1)))
    assert_matches_statsmodels(line["intercept"], intercept_model, patients)
    slope_model = sm.OLS(labels, sm.add_constant(predictions))
    assert_matches_statsmodels(line["slope"], slope_model, patients)


@pytest.mark.parametrize(
    ("labels", "probabilities", "defined_names"),
    [
        ([0, 0, 1, 1], [0.1, 0.2, 0.8, 0.9], ["intercept"]),
        ([0, 0, 1, 1], [0.5] * 4, ["intercept"]),
        ([0, 0, 0, 0], [0.1, 0.2, 0.8, 0.9], []),
        ([0, 1, 0, 1], [0, 0.2, 0.8, 1], ["intercept", "slope"]),
    ],
)
def test_degenerate_fits_are_undefined_or_state_why_they_have_no_interval(
    labels, probabilities, defined_names
):
    problem = BinaryProblem(np.array(labels, float), np.array(probabilities, float))
    line = fit_logistic_calibration(problem, np.arange(4))
    assert [name for name in line if line[name]["value"] is not None] == defined_names
    assert all(line[name]["missing_interval"] == "fewer than 10 patients" for name in defined_names)
