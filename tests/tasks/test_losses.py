"""Each loss is the negative log-likelihood of the label under the task's outputs."""

import numpy as np
import pytest
import torch

from trajdist.cohort.target import TargetSpec
from trajdist.registry import TASKS


def test_ordinal_loss_and_outputs_match_the_hazard_model():
    task = TASKS["ordinal"](
        TargetSpec("ordinal", [*"012"]), class_weights=torch.tensor([1.0, 2, 3])
    )
    logits = torch.tensor([[0.2, 0.25]]).logit().expand(4, 2)
    probabilities = [0.2, 0.8 * 0.25, 0.8 * 0.75]
    losses, weights = task.compute_losses_and_weights(
        logits, torch.tensor([[0], [1], [2], [np.nan]])
    )
    assert task.compute_outputs(logits)[0].tolist() == pytest.approx(probabilities)
    assert (-losses[:3, 0]).exp().tolist() == pytest.approx(probabilities)
    assert weights[:, 0].tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("has_event", "time", "likelihood"),
    [
        (1, 10, 0.2),
        (1, 11, 0.8 * 0.25),
        (1, 31, 0.8 * 0.75),
        (0, 4, 1),
        (0, 19, 0.8),
        (0, 21, 0.8 * 0.75),
    ],
)
def test_survival_loss_handles_events_and_censoring(has_event, time, likelihood):
    task = TASKS["survival"](TargetSpec("survival", []), fitted_parameters=[10, 30])
    logits, labels = torch.tensor([[0.2, 0.25]]).logit(), np.float32([[has_event, time]])
    risks = task.compute_outputs(logits).numpy()
    assert risks[0] == pytest.approx([0.2, 0.4])
    loss, _ = task.compute_losses_and_weights(logits, torch.from_numpy(labels))
    expected = pytest.approx(-np.log(likelihood), abs=1e-6)
    assert loss.item() == expected
    assert task.compute_metrics(labels, risks)["log_loss"] == (expected if likelihood < 1 else None)


def test_regression_loss_is_independent_of_the_label_unit():
    logits = torch.tensor([[0.5], [-1], [7]])
    for unit in (1, 1000):
        labels = unit * np.float32([[1], [3], [np.nan]])
        task = TASKS["regression"](
            TargetSpec("regression", []), TASKS["regression"].fit_parameters(labels[:2])
        )
        losses, weights = task.compute_losses_and_weights(logits, torch.from_numpy(labels))
        assert (losses * weights)[:, 0].tolist() == [1.5**2, 2**2, 0]
        assert task.compute_outputs(logits)[0] == 2.5 * unit


def test_every_training_event_falls_in_an_interval():
    labels = np.float32([[1, 365], [1, 730], [1, 1825], [0, 4000]])
    assert TASKS["survival"].fit_parameters(labels) == [365, 730, 1830]
