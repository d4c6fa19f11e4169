"""Metrics as functions of sample weights, so that all bootstrap resamples share one sort.

Weights are [samples, resamples], and a result is [resamples], NaN where it is undefined. With
weights of 1 they are the usual metrics, and are tested against scikit-learn's.

A resample's weights are counts in fp32, whose sums are exact up to 16 million and twice as fast as
in fp64. Products and ratios must be computed in fp64.
"""

import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

NumericArray = NDArray[Any]
MetricFunction = Callable[[NumericArray], NumericArray]
MetricFunctions = dict[str, MetricFunction]


def build_histogram_matrix(
    bin_indices: NumericArray, bin_count: int, mask: NumericArray | bool = True
) -> Any:
    """Build a sparse matrix [bin_count, n] whose product with weights sums them by bin.

    Args:
        bin_indices: [n], the bin of each sample.
        bin_count: The number of bins.
        mask: bool [n], the samples to include. The default includes all.
    """
    sample_indices = np.flatnonzero(np.broadcast_to(mask, bin_indices.shape))
    coordinates = (bin_indices[sample_indices], sample_indices)
    shape = (bin_count, len(bin_indices))
    # A product with this layout reads the weights in order, which is 2.5 times as fast as CSR.
    return csc_array((np.ones(len(sample_indices), np.float32), coordinates), shape=shape)


def cache_last_result[Result](
    function: Callable[[NumericArray], Result],
) -> Callable[[NumericArray], Result]:
    """Return `function`, caching each thread's result for the array that it last passed.

    Metrics that derive from the same sums thus share one pass over the weights. The array is
    compared by identity, so it must not be modified.
    """
    thread_state = threading.local()

    def get_or_compute(weights: NumericArray) -> Result:
        if getattr(thread_state, "weights", None) is not weights:
            thread_state.result, thread_state.weights = function(weights), weights
        result: Result = thread_state.result
        return result

    return get_or_compute


def divide_or_nan(numerator: NumericArray, denominator: NumericArray) -> NumericArray:
    """Divide elementwise, giving NaN where `denominator` is not positive."""
    divisors: NumericArray = np.where(denominator > 0, denominator, np.nan)
    quotients: NumericArray = numerator / divisors
    return quotients


def build_mean_metric(values: NumericArray, mask: NumericArray | None = None) -> MetricFunction:
    """Build the weighted mean of `values` [n], over the samples in `mask` [n] if it is given."""
    indicators = np.ones(len(values)) if mask is None else mask.astype(float)
    numerator_and_denominator = np.stack([values * indicators, indicators])
    return lambda weights: divide_or_nan(*numerator_and_denominator @ weights)


class WeightedSums:
    """The weighted sums that several metrics need, which one matrix product computes together."""

    def __init__(self) -> None:
        self._terms: list[NumericArray] = []
        terms = self._terms  # the functions must not refer to `self`, or it would form a cycle
        stack_terms = cache(lambda: np.vstack(terms, dtype=float))
        self._compute_sums = cache_last_result(
            lambda weights: stack_terms() @ weights.astype(float)
        )

    def add_terms(self, terms: NumericArray) -> Callable[[NumericArray], NumericArray]:
        """Return a function from weights to the sums [k, resamples] of `terms` [k, n].

        All terms must be added before any such function is called.
        """
        start = sum(map(len, self._terms))
        self._terms.append(terms)
        return lambda weights: self._compute_sums(weights)[start : start + len(terms)]


def restrict_metrics(functions: MetricFunctions, mask: NDArray[np.bool_]) -> MetricFunctions:
    """Adapt functions that were built on the samples in `mask` to take the weights of all."""
    select_weights = cache_last_result(lambda weights: weights[mask])

    def restrict(function: MetricFunction) -> MetricFunction:
        return lambda weights: function(select_weights(weights))

    return functions if mask.all() else {name: restrict(functions[name]) for name in functions}


def compute_nan_mean(values: NumericArray) -> NumericArray:
    """Average over the first axis, ignoring NaN. Unlike `np.nanmean`, it never warns."""
    return divide_or_nan(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))


def build_macro_average(
    metric_functions: Iterable[MetricFunction], sample_count: int
) -> MetricFunction:
    """Build the mean of those `metric_functions` that are defined on all `sample_count` samples.

    The result is NaN for a resample on which any of those functions is undefined.
    """
    functions = list(metric_functions)

    @cache
    def select_defined_functions() -> list[MetricFunction]:
        if len(functions) == 1:
            return functions
        unit_weights = np.ones((sample_count, 1))
        return [function for function in functions if np.isfinite(function(unit_weights))]

    def compute_average(weights: NumericArray) -> NumericArray:
        defined_functions = select_defined_functions()
        values = (function(weights) for function in defined_functions)
        total = sum(values, np.zeros(weights.shape[1]))
        return divide_or_nan(total, np.array(len(defined_functions)))

    return compute_average


class RankingMetrics:
    """Metrics of how well scores rank the positive samples above the negative ones.

    The thresholds are the distinct scores of the positives, which have one bin per threshold. The
    negatives have one bin below each threshold, and one for the rest.

    Args:
        is_positive: [n], the label of each sample.
        scores: [n], higher for a sample that is predicted to be positive.
        mask: bool [n], the samples to include. The default includes all.
    """

    def __init__(
        self, is_positive: NDArray[np.bool_], scores: NumericArray, mask: NumericArray | bool = True
    ) -> None:
        thresholds = np.unique(scores[is_positive & mask])
        threshold_count = len(thresholds)
        left_bins = np.searchsorted(thresholds, scores, "left")
        right_bins = np.searchsorted(thresholds, scores, "right")
        bins = np.where(is_positive, left_bins, threshold_count + right_bins)
        matrix = build_histogram_matrix(bins, 2 * threshold_count + 1, mask)
        # Ties between a negative and a positive are usually rare, so they have their own matrix.
        is_tied = ~is_positive & (left_bins < right_bins) & mask
        self._tied_bins = np.unique(left_bins[is_tied])
        tie_indices = np.searchsorted(self._tied_bins, left_bins)
        self._tie_matrix = build_histogram_matrix(tie_indices, len(self._tied_bins), is_tied)

        def compute_histograms(weights: NumericArray) -> tuple[NumericArray, NumericArray]:
            """Return the weight of the positives by bin, and the negatives' cumulative weight."""
            histogram = matrix @ weights
            positives, negatives = histogram[:threshold_count], histogram[threshold_count:]
            return positives.astype(float), negatives.cumsum(axis=0, out=negatives)

        self._compute_histograms = cache_last_result(compute_histograms)

    def compute_auroc(self, weights: NumericArray) -> NumericArray:
        """Return the area under the ROC curve for each resample. A tie counts as one half."""
        positives, cumulative_negatives = self._compute_histograms(weights)
        ordered_weight = np.einsum("ij,ij->j", positives, cumulative_negatives[:-1])
        tied_weight = (positives[self._tied_bins] * (self._tie_matrix @ weights)).sum(axis=0)
        pair_weight = positives.sum(axis=0) * cumulative_negatives[-1]
        return divide_or_nan(ordered_weight + tied_weight / 2, pair_weight)

    def compute_average_precision(self, weights: NumericArray) -> NumericArray:
        """Return the average precision for each resample, or NaN for one that lacks a class."""
        positives, cumulative_negatives = self._compute_histograms(weights)
        total_negatives = cumulative_negatives[-1]
        true_positives = positives[::-1].cumsum(axis=0)[::-1]
        predicted_positives = true_positives + total_negatives - cumulative_negatives[:-1]
        precisions = true_positives / predicted_positives.clip(min=1e-12)
        return divide_or_nan(
            np.einsum("ij,ij->j", positives, precisions),
            positives.sum(axis=0) * (total_negatives > 0),
        )
