"""The primary metric within the subgroups that the kept columns define."""

from typing import Any

import numpy as np

from trajdist.cohort.reader import Cohort
from trajdist.config.schema import ValidationConfig
from trajdist.metrics.bootstrap import compute_bootstrap_estimates
from trajdist.metrics.kept_columns import assign_subgroups
from trajdist.metrics.populations import Population, resolve_primary_metric
from trajdist.tasks.base import Task
from trajdist.tasks.disclosure import has_min_patient_count


def compute_subgroup_metrics(
    cohort: Cohort, task: Task, population: Population, config: ValidationConfig
) -> dict[str, dict[str, Any]]:
    """Compute the primary metric in each subgroup of each kept column.

    Returns:
        The counts and the estimate, by column and then by subgroup. A subgroup with fewer than
        `MIN_PATIENTS_PER_VALUE` patients is omitted.
    """
    rows, labels, outputs = population.select_labelled()
    metric = resolve_primary_metric(task, config)
    results: dict[str, dict[str, Any]] = {}
    for column_name, column in cohort.read_kept_columns(rows).items():
        groups = assign_subgroups(column, cohort.patient_indices[rows])
        for group, indices in groups.groupby(groups, observed=True).indices.items():
            patients = cohort.patient_indices[rows[indices]]
            if not has_min_patient_count(patients):
                continue
            statistic = task.build_metric_functions(labels[indices], outputs[indices])[metric]
            counts = {"patients": len(np.unique(patients)), "labelled": len(patients)}
            estimates = compute_bootstrap_estimates({metric: statistic}, patients)
            results.setdefault(str(column_name), {})[str(group)] = counts | estimates
    return results
