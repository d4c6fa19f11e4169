"""The fraction of events that an early-warning model detects, and its lead time."""

import numpy as np
import pandas as pd

from trajdist.cohort.index import CohortIndex
from trajdist.metrics.populations import Population
from trajdist.tasks.base import Metrics

ALARM_SPECIFICITY = 0.9


def compute_lead_time_metrics(cohort: CohortIndex, visit_population: Population) -> Metrics:
    """Compute the event-level metrics of each event, keyed as `METRIC/EVENT`.

    An alarm is a risk above the `ALARM_SPECIFICITY` quantile of the negative visits' risks. Only an
    alarm within the horizon detects an event, or a constant alarm would have a long lead time.

    Returns:
        The counts `events` and `positive_visits`, the `prevalence` of positive visits, the fraction
        of events `caught`, and their median `lead_time`. An undefined metric is None.
    """
    assert cohort.times_until_events is not None
    series = cohort.series_indices[visit_population.rows]
    columns = (
        visit_population.labels.T,
        visit_population.outputs.T,
        cohort.times_until_events[visit_population.rows].T,
    )
    metrics = Metrics()
    for name, labels, risks, times_to_event in zip(cohort.target.classes, *columns, strict=True):
        is_positive, is_negative = labels == 1, labels == 0
        event_count = len(np.unique(series[is_positive]))
        event_metrics: Metrics = {"events": event_count, "positive_visits": int(is_positive.sum())}
        event_metrics |= dict.fromkeys(["prevalence", "caught", "lead_time"])
        if event_count and is_negative.any():
            threshold = np.quantile(risks[is_negative], ALARM_SPECIFICITY, method="inverted_cdf")
            is_alarm = is_positive & (risks > threshold)
            lead_times = pd.Series(times_to_event[is_alarm]).groupby(series[is_alarm]).max()
            event_metrics |= {
                "prevalence": float(is_positive.sum() / (is_positive | is_negative).sum()),
                "caught": len(lead_times) / event_count,
                "lead_time": float(lead_times.median()) if len(lead_times) else None,
            }
        metrics |= {f"{key}/{name}": value for key, value in event_metrics.items()}
    return metrics
