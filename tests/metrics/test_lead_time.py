from types import SimpleNamespace

import numpy as np

from trajdist.metrics.lead_time import compute_lead_time_metrics
from trajdist.metrics.populations import Population


def compute_metrics(visits):
    """Compute the metrics of `visits`, which are (series, time to event, label, risk) tuples."""
    series, *columns = map(np.array, zip(*visits, strict=True))
    times_to_event, labels, risks = (column[:, None] for column in columns)
    cohort = SimpleNamespace(
        series_indices=series,
        times_until_events=times_to_event,
        target=SimpleNamespace(classes="e"),
    )
    metrics = compute_lead_time_metrics(cohort, Population(np.arange(len(series)), labels, risks))
    return {name.removesuffix("/e"): value for name, value in metrics.items()}


NEGATIVE_VISITS = [(0, np.inf, 0, risk / 20) for risk in range(1, 10)]  # risks up to 0.45


def test_lead_time_is_measured_from_the_first_alarm_within_the_horizon():
    detected = [(1, 9, 0, 0.9), (1, 3, 1, 0.45), (1, 2, 1, 0.6), (1, 1, 1, 0.7), (2, 3, 1, 0.5)]
    missed = [(3, 1, 1, 0.2), (3, -1, np.nan, 1.0)]
    assert compute_metrics(NEGATIVE_VISITS + detected + missed) == {
        "events": 3,
        "positive_visits": 5,
        "prevalence": 5 / 15,
        "caught": 2 / 3,
        "lead_time": 2.5,
    }


def test_undefined_metrics_are_none():
    assert compute_metrics(NEGATIVE_VISITS)["caught"] is None
    missed = compute_metrics([*NEGATIVE_VISITS, (1, 1, 1, 0.0)])
    assert (missed["caught"], missed["lead_time"]) == (0, None)
