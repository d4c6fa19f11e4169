"""Weighted metrics for censored event times. Both are tested against scikit-survival."""

import numpy as np
from numpy.typing import NDArray

from trajdist.tasks.weighted_metrics import (
    MetricFunction,
    NumericArray,
    build_histogram_matrix,
    compute_nan_mean,
    divide_or_nan,
)


def build_concordance_metric(
    has_event: NDArray[np.bool_], times: NumericArray, risks: NumericArray
) -> MetricFunction:
    """Build Harrell's concordance index.

    It is the fraction of comparable pairs in which the sample with the earlier event has the higher
    risk. A tie in risk counts as one half. As in a merge sort, each pair is counted at the highest
    bit in which its two time ranks differ, which avoids a loop over pairs.

    Args:
        has_event: [n], false for a censored sample.
        times: [n], the time of the event or of censoring.
        risks: [n], higher for an earlier predicted event.
    """
    # At equal times, an event ranks before a censoring.
    time_ranks = 2 * np.unique(times, return_inverse=True)[1] + ~has_event
    risk_ranks = np.unique(risks, return_inverse=True)[1]
    sample_count = len(risks)
    levels = []
    for bit in range(int(time_ranks.max(initial=0)).bit_length()):
        # A group shares the time rank's higher bits. `keys` orders by group and then by risk.
        group_offsets = (time_ranks >> (bit + 1)) * sample_count
        keys = group_offsets + risk_ranks
        is_later = (time_ranks >> bit) % 2 == 1
        event_indices = np.flatnonzero(has_event & ~is_later)
        later_indices = np.flatnonzero(is_later)[np.argsort(keys[is_later])]
        all_boundaries = (group_offsets, keys, keys + 1, group_offsets + sample_count)
        event_boundaries = [boundaries[event_indices] for boundaries in all_boundaries]
        boundary_indices = np.searchsorted(keys[later_indices], event_boundaries)
        levels.append((event_indices, later_indices, boundary_indices))

    def compute_concordance(weights: NumericArray) -> NumericArray:
        weights = weights.astype(float)
        concordant_weight, comparable_weight = np.zeros((2, weights.shape[1]))
        for event_indices, later_indices, boundary_indices in levels:
            prefix_sums = _compute_prefix_sums(weights[later_indices])
            group_start, ties_start, ties_end, group_end = prefix_sums[boundary_indices]
            lower_risk_weights = (ties_start + ties_end) / 2 - group_start
            event_weights = weights[event_indices]
            concordant_weight += (event_weights * lower_risk_weights).sum(axis=0)
            comparable_weight += (event_weights * (group_end - group_start)).sum(axis=0)
        return divide_or_nan(concordant_weight, comparable_weight)

    return compute_concordance


def build_brier_metric(
    has_event: NDArray[np.bool_],
    times: NumericArray,
    risks: NumericArray,
    interval_ends: NumericArray,
) -> MetricFunction:
    """Build the Brier score, averaged over the `interval_ends` that some follow-up exceeds.

    Samples are weighted by the inverse of G, the Kaplan-Meier probability of remaining uncensored.
    An event at time t is observed even if censoring falls on t too, so its weight is 1/G(t−). A
    sample that is followed beyond an interval's end has the weight 1/G(end).

    Args:
        has_event: [n], false for a censored sample.
        times: [n], the time of the event or of censoring.
        risks: [n, intervals], the predicted cumulative risk at each interval's end.
        interval_ends: [intervals].
    """
    unique_times, time_indices = np.unique(times, return_inverse=True)
    exit_matrix = build_histogram_matrix(time_indices, len(unique_times))
    censoring_matrix = build_histogram_matrix(time_indices, len(unique_times), ~has_event)
    has_exited = times[:, None] <= interval_ends
    is_followed = times[:, None] > interval_ends
    squared_errors = (has_event[:, None] | is_followed) * np.square(has_exited - risks)
    end_indices = np.searchsorted(unique_times, interval_ends, side="right")
    curve_indices = np.where(has_exited, time_indices[:, None], end_indices)  # where to read G

    def compute_brier_score(weights: NumericArray) -> NumericArray:
        weights = weights.astype(float)
        censored_weights = censoring_matrix @ weights
        total_weight = weights.sum(axis=0)
        # Events precede censorings at the same time, so they are not at risk of censoring.
        at_risk_weights = total_weight - (exit_matrix @ weights).cumsum(axis=0) + censored_weights
        curve = np.cumprod(1 - censored_weights / at_risk_weights.clip(min=1), axis=0)
        curve = np.pad(curve, [(1, 0), (0, 0)], constant_values=1).clip(min=1e-12)
        error_sums = [
            errors @ (weights / curve[indices])
            for errors, indices in zip(squared_errors.T, curve_indices.T, strict=True)
        ]
        has_follow_up = is_followed.T @ weights > 0
        return compute_nan_mean(divide_or_nan(np.array(error_sums), total_weight * has_follow_up))

    return compute_brier_score


def _compute_prefix_sums(weights: NumericArray) -> NumericArray:
    """Return the cumulative sums over the first axis, preceded by a row of zeros."""
    return np.pad(weights.cumsum(axis=0), [(1, 0), (0, 0)])
