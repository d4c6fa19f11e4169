import pandas as pd

from trajdist.cohort.target import TargetSpec
from trajdist.config.schema import ValidationConfig
from trajdist.metrics.populations import compute_selection_score
from trajdist.registry import TASKS
from trajdist.utils.files import write_csv


def test_selection_score_uses_the_configured_population_and_breaks_ties_by_loss():
    def compute_score(auroc, log_loss, **config_options):
        populations = {
            "all": {"auroc": 0, "log_loss": 9},
            "first": {"auroc": auroc, "log_loss": log_loss},
        }
        return compute_selection_score(
            populations,
            TASKS["binary"](TargetSpec("binary", [])),
            ValidationConfig(population="first", **config_options),
        )

    assert compute_score(0.9, 0.5) > compute_score(0.8, 0.1) > compute_score(0.8, 0.2)
    assert compute_score(0.8, 0.1, metric="log_loss") > compute_score(0.9, 0.5, metric="log_loss")
    assert compute_score(None, 0.1) > compute_score(None, 0.2)
    assert compute_score(None, None) is None


def test_lower_regression_error_has_a_higher_selection_score():
    task = TASKS["regression"](TargetSpec("regression", []))
    small, large = ({"all": {"mae": error, "rmse": 9}} for error in (1, 2))
    small_error_score = compute_selection_score(small, task, ValidationConfig())
    large_error_score = compute_selection_score(large, task, ValidationConfig())
    assert small_error_score > large_error_score


def test_write_csv_escapes_spreadsheet_formulas(tmp_path):
    write_csv(tmp_path / "out.csv", pd.DataFrame({"=h": ["=1+1", "@a", "-2+3", "-3", "007"]}))
    lines = (tmp_path / "out.csv").read_text().split()
    assert lines == ["'=h", "'=1+1", "'@a", "'-2+3", "-3", "007"]
