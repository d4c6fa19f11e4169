"""Survival analysis: the time from an image to an event, with censoring."""

from collections.abc import Iterable, Sequence
from decimal import ROUND_CEILING, Context
from functools import cache
from typing import override

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from trajdist.cohort.index import IntArray
from trajdist.cohort.target import Labels
from trajdist.errors import TrajdistError
from trajdist.registry import TASKS
from trajdist.tasks.base import Task, TaskOutputs
from trajdist.tasks.disclosure import MIN_PATIENTS_PER_VALUE, generalize_quantile
from trajdist.tasks.hazards import compute_hazard_loss, compute_log_survival
from trajdist.tasks.survival_metrics import build_brier_metric, build_concordance_metric
from trajdist.tasks.weighted_metrics import MetricFunctions, build_mean_metric

MAX_INTERVAL_COUNT = 8
MIN_SURVIVAL = 1e-7  # keeps its logarithm finite in fp32


@TASKS.register("survival")
class SurvivalTask(Task):
    """A discrete hazard model, with one logit for each time interval.

    A label has two columns: whether the event was observed, and the time until the event or the end
    of follow-up. `fitted_parameters` holds the end of each interval, and each output is the
    cumulative risk at one of those ends.
    """

    label_format = "survival"
    metric_names = ("concordance", "brier", "log_loss")

    @staticmethod
    @override
    def fit_parameters(labels: Labels) -> list[float]:
        """Return up to `MAX_INTERVAL_COUNT` interval ends, at quantiles of the event times.

        The ends are rounded up to three significant digits.
        """
        event_times = labels[labels[:, 0] == 1, 1]
        return _round_up_interval_ends(_compute_quantiles(event_times, MAX_INTERVAL_COUNT))

    @classmethod
    @override
    def fit_exportable_parameters(cls, labels: Labels, patients: IntArray) -> list[float]:
        """Return interval ends that each describe at least five patients.

        The latest events can fall after the last end, and then count as surviving every interval.
        """
        has_event = labels[:, 0] == 1
        times, patients = labels[has_event, 1], patients[has_event]
        interval_count = min(len(np.unique(patients)) // MIN_PATIENTS_PER_VALUE, MAX_INTERVAL_COUNT)
        ends = _compute_quantiles(times, max(interval_count, 1))
        return _round_up_interval_ends(
            np.float32(generalize_quantile(end, times, patients)) for end in ends
        )

    @property
    @override
    def output_names(self) -> list[str]:
        return [f"risk_by_{end:g}" for end in self.fitted_parameters]

    @override
    def compute_losses_and_weights(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        losses = compute_hazard_loss(logits, *self._discretize_labels(labels.nan_to_num()))
        return losses[:, None], 1.0 * ~labels[:, :1].isnan()

    @override
    def compute_outputs(self, logits: Tensor) -> Tensor:
        return -compute_log_survival(logits).expm1()

    def interpolate_risks(self, outputs: Tensor, times: Sequence[float]) -> Tensor:
        """Return the cumulative risks [n, len(times)] that `outputs` imply at other `times`.

        The hazard is constant within each interval, and the last one continues after its end.
        """
        ends = np.array(self.fitted_parameters)
        widths = np.diff(ends, prepend=0)
        # The elapsed fraction [intervals, times] of each interval.
        fractions = (np.array(times) - (ends - widths)[:, None]).clip(min=0) / widths[:, None]
        fractions[:-1] = fractions[:-1].clip(max=1)
        # Each output's log-survival adds to its own interval, and subtracts from the next.
        coefficients = -np.diff(fractions, axis=0, append=0)
        log_survival = (1 - outputs).clamp(min=MIN_SURVIVAL).log()
        return 1 - (log_survival @ outputs.new_tensor(coefficients.tolist())).exp()

    @override
    def build_output_table(self, outputs: TaskOutputs) -> pd.DataFrame:
        return pd.DataFrame(outputs, columns=self.output_names)

    @override
    def build_label_table(self, labels: Labels) -> pd.DataFrame:
        event = pd.Series(labels[:, 0]).astype("Int8").astype(object)
        return pd.DataFrame({"event": event, "duration": labels[:, 1].astype(str).astype(float)})

    @override
    def build_labelled_metric_functions(
        self, labels: Labels, outputs: TaskOutputs
    ) -> MetricFunctions:
        has_event, times = labels[:, 0] == 1, labels[:, 1]
        interval_ends = np.array(self.fitted_parameters, np.float32)
        # The concordance ranks by the expected time from the event to the last interval end.
        risk_scores = outputs @ np.diff(interval_ends, prepend=0)

        survived_counts = self._discretize_labels(torch.from_numpy(labels))[0].numpy()
        survival = np.pad(1 - outputs, [(0, 0), (1, 1)], constant_values=(1, 0))
        rows = np.arange(len(labels))
        survival_before = survival[rows, survived_counts]
        survival_after = survival[rows, survived_counts + 1]
        likelihoods = survival_before - has_event * survival_after
        losses = -np.log(likelihoods.clip(min=np.finfo(float).eps))
        is_informative = (has_event | (survived_counts > 0)).any()
        return {
            "concordance": build_concordance_metric(has_event, times, risk_scores),
            "brier": build_brier_metric(has_event, times, outputs, interval_ends),
            "log_loss": build_mean_metric(losses, mask=np.full(len(losses), is_informative)),
        }

    def _discretize_labels(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the number of intervals [n] that each row survived, and whether it has an event.

        A censored row survives an interval if it is censored in the second half, so that the
        rounding errors cancel on average.
        """
        has_event, times = labels[:, 0] == 1, labels[:, 1:]
        ends = _get_interval_ends(tuple(self.fitted_parameters), labels.device)
        midpoints = ends - ends.diff(prepend=ends.new_zeros(1)) / 2
        has_survived = torch.where(has_event[:, None], times > ends, times >= midpoints)
        return has_survived.sum(dim=1), has_event


def _compute_quantiles(
    event_times: NDArray[np.float32], quantile_count: int
) -> NDArray[np.float32]:
    """Return the quantiles of `event_times` at 1/quantile_count, 2/quantile_count, ..., 1."""
    if len(event_times) == 0:
        raise TrajdistError("a survival task needs an observed event in the training split")
    fractions = np.arange(1, quantile_count + 1) / quantile_count
    return np.asarray(np.quantile(event_times, fractions, method="inverted_cdf"))


def _round_up_interval_ends(interval_ends: Iterable[np.float32]) -> list[float]:
    """Return the sorted, distinct ends after rounding up to three significant digits.

    Rounding up keeps an event at an end within its interval.
    """
    context = Context(prec=3, rounding=ROUND_CEILING)
    return sorted({float(context.create_decimal(str(end))) for end in interval_ends})


@cache
def _get_interval_ends(interval_ends: tuple[float, ...], device: torch.device) -> Tensor:
    """Return `interval_ends` as a tensor on `device`.

    It is cached, because a CUDA graph cannot copy from pageable host memory.
    """
    return torch.tensor(interval_ends, device=device)
