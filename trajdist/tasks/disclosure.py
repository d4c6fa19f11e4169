"""Statistics for model files, in which no value may describe fewer than five patients."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trajdist.cohort.index import IntArray

MIN_PATIENTS_PER_VALUE = 5


def has_min_patient_count(patients: IntArray) -> bool:
    """Return whether `patients` has at least `MIN_PATIENTS_PER_VALUE` distinct IDs."""
    return len(np.unique(patients)) >= MIN_PATIENTS_PER_VALUE


def round_to_power_of_ten(value: float) -> float:
    """Return the power of ten nearest to `abs(value)` on a log scale, or 1 if `value` is zero."""
    return float(10 ** np.round(np.log10(abs(value)))) if value else 1.0


def generalize_quantile(quantile: float, values: NDArray[np.floating], patients: IntArray) -> float:
    """Replace a quantile, which can be one patient's value, by a value that describes five.

    Args:
        quantile: A quantile of `values`.
        values: An array of shape [count].
        patients: The patient of each value.

    Returns:
        The mean of the five patients' values that are nearest to `quantile`, which is exactly their
        value if they share one. With fewer patients, only the order of magnitude of `quantile`.
    """
    if not has_min_patient_count(patients):
        return round_to_power_of_ten(quantile)
    order = np.abs(values - quantile).argsort(kind="stable")
    is_patients_nearest = ~pd.Index(patients[order]).duplicated()
    nearest_values = values[order[is_patients_nearest][:MIN_PATIENTS_PER_VALUE]]
    if (nearest_values == nearest_values[0]).all():
        return float(nearest_values[0])
    return float(nearest_values.mean(dtype=float))
