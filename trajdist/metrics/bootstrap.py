"""A bootstrap that resamples patients, because one patient's images are not independent."""

from collections.abc import Iterator, Mapping
from typing import NotRequired, TypedDict

import numpy as np

from trajdist.cohort.index import IntArray
from trajdist.tasks.weighted_metrics import MetricFunction, NumericArray
from trajdist.utils.parallel import count_rank_cores, map_with_prefetch

RESAMPLE_COUNT = 1000
MAX_WEIGHTS_PER_CHUNK = 6_000_000
# A wider chunk's histograms would not fit in the processor's cache, and a narrower one is slower.
MAX_RESAMPLES_PER_CHUNK = 32
MAX_THREAD_COUNT = 8
MIN_DEFINED_FRACTION = 0.9
MIN_INTERVAL_WIDTH = 1e-12

ConfidenceInterval = tuple[float, float] | None


class Estimate(TypedDict):
    """A statistic with its 95% confidence interval, as it is stored in JSON.

    Attributes:
        value: The statistic, or None if it is undefined.
        interval: Its lower and upper limit, or None.
        missing_interval: Why a defined value has no interval.
    """

    value: float | None
    interval: ConfidenceInterval
    missing_interval: NotRequired[str]


def count_statistics_threads() -> int:
    """Return the number of threads among which to divide resamples or findings."""
    return min(count_rank_cores(), MAX_THREAD_COUNT)


def compute_bootstrap_replicates(
    statistics: list[MetricFunction], patient_ids: IntArray, seed: int = 0
) -> NumericArray:
    """Evaluate each statistic on the same `RESAMPLE_COUNT` resamples of the patients.

    Args:
        statistics: Functions that map weights [entries, resamples] to values [resamples]. Several
            threads may call them at once.
        patient_ids: [entries], the patient of each entry.
        seed: The seed of the resampling.

    Returns:
        [statistics, RESAMPLE_COUNT], NaN where a statistic is undefined.
    """
    unique_ids, patient_by_entry = np.unique(patient_ids, return_inverse=True)
    patient_count = len(unique_ids)

    def draw_patients() -> Iterator[IntArray]:
        generator = np.random.default_rng(seed)
        max_chunk_size = max(MAX_WEIGHTS_PER_CHUNK // max(len(patient_by_entry), 1), 1)
        max_chunk_size = min(max_chunk_size, MAX_RESAMPLES_PER_CHUNK)
        for start in range(0, RESAMPLE_COUNT, max_chunk_size):
            chunk_size = min(max_chunk_size, RESAMPLE_COUNT - start)
            yield generator.integers(max(patient_count, 1), size=(chunk_size, patient_count))

    def evaluate_chunk(samples: IntArray) -> list[NumericArray]:
        counts = [np.bincount(sample, minlength=patient_count) for sample in samples]
        weights = np.stack(counts, axis=1).astype(np.float32).take(patient_by_entry, axis=0)
        return [statistic(weights) for statistic in statistics]

    chunks = map_with_prefetch(evaluate_chunk, draw_patients(), count_statistics_threads())
    return np.concatenate(list(chunks), axis=1)


def compute_bootstrap_samples[Key](
    statistics: Mapping[Key, MetricFunction], patient_ids: IntArray, seed: int = 0
) -> dict[Key, NumericArray]:
    """Return the samples [1 + RESAMPLE_COUNT] of each statistic: its value, then its replicates.

    The resamples depend only on `patient_ids` and `seed`, so the samples of two calls are paired.
    """
    if not statistics or len(patient_ids) == 0:
        return {key: np.full(1 + RESAMPLE_COUNT, np.nan) for key in statistics}
    unit_weights = np.ones((len(patient_ids), 1))
    values = [statistic(unit_weights) for statistic in statistics.values()]
    replicates = compute_bootstrap_replicates([*statistics.values()], patient_ids, seed)
    return dict(zip(statistics, np.hstack([values, replicates]), strict=True))


def summarize_samples(samples: NumericArray) -> Estimate:
    """Return the value in `samples` [1 + resamples], with the replicates' percentile interval.

    There is no interval if fewer than `MIN_DEFINED_FRACTION` of the resamples define the statistic,
    or if its width is zero, as for a perfect score, which would overstate certainty.
    """
    value, replicates = float(samples[0]), samples[1:]
    if np.isnan(value):
        return Estimate(value=None, interval=None)
    defined_fraction = np.isfinite(replicates).mean()
    if defined_fraction < MIN_DEFINED_FRACTION:
        reason = f"undefined in {1 - defined_fraction:.0%} of resamples"
        return Estimate(value=value, interval=None, missing_interval=reason)
    low, high = np.nanquantile(replicates, [0.025, 0.975])
    if high - low <= MIN_INTERVAL_WIDTH:
        return Estimate(value=value, interval=None, missing_interval="the resamples agree")
    return Estimate(value=value, interval=(float(low), float(high)))


def compute_bootstrap_estimates[Key](
    statistics: Mapping[Key, MetricFunction], patient_ids: IntArray
) -> dict[Key, Estimate]:
    """Compute each of `statistics`, with its 95% percentile interval."""
    samples = compute_bootstrap_samples(statistics, patient_ids)
    return {key: summarize_samples(values) for key, values in samples.items()}
