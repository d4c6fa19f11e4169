"""Synthetic cohorts for the non-binary tasks, the time-aware model and early warning."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from trajdist.synthetic.progression import SyntheticChest

# Returns the manifest columns of one series, including `time`, and the `severity` of each visit.
SeriesSampler = Callable[[np.random.Generator], dict[str, Any]]


def sample_multitask_series(rng: np.random.Generator) -> dict[str, Any]:
    """Sample a series of a progressing disease, with a label column for each task.

    A higher final severity makes the event (`died`) earlier.
    """
    visit_times = np.cumsum(rng.integers(1, 8, rng.integers(1, 4)))
    severity = (rng.uniform(0, 0.9) + 0.005 * visit_times).clip(max=1)
    event_time = visit_times[-1] + 400 * np.exp(-3 * severity[-1]) * rng.gamma(8, 1 / 8)
    censoring_time = visit_times[-1] + rng.uniform(1, 600)
    findings = np.select([severity > 0.7, severity > 0.3], ["opacity|large", "opacity"], "none")
    return {
        "time": visit_times,
        "severity": severity,
        "sick": (severity > 0.5).astype(int),
        "stage": np.array(["early", "middle", "late"])[np.digitize(severity, [0.35, 0.65])],
        "findings": findings,
        "grade": np.digitize(severity, [0.2, 0.4, 0.6, 0.8]),
        "percent": np.round(100 * severity, 1),
        "died": round(event_time) if event_time < censoring_time else None,
        "last_seen": round(min(event_time, censoring_time)),
    }


def sample_progression_rate_series(rng: np.random.Generator) -> dict[str, Any]:
    """Sample a series whose label determines only its rate of progression.

    The severities, and so the images, are independent of the label. Only the times depend on it.
    """
    severity_change = np.exp(rng.uniform(np.log(0.15), np.log(0.75)))
    initial_severity = rng.uniform(0.15, 0.95 - severity_change)
    severity = initial_severity + np.linspace(0, severity_change, rng.integers(3, 6))
    is_fast = int(rng.random() < 0.5)
    visit_times = (severity - severity[0]) / (0.016 if is_fast else 0.01)
    return {"time": visit_times.round(2), "severity": severity, "label": is_fast}


def sample_deterioration_series(rng: np.random.Generator) -> dict[str, Any]:
    """Sample a hospital stay with measurements and two events, for early warning.

    Opacities grow before admission to intensive care. Lactate rises before shock, which occurs
    earlier in older patients.
    """
    visit_times = np.cumsum(rng.integers(1, 3, rng.integers(4, 12)))
    age = rng.integers(30, 90)
    icu_time, shock_time = rng.uniform(3, 30), rng.uniform(3, 50 - age / 3)
    lactate_noise = rng.normal(0, 0.3, len(visit_times))
    lactate = 1 + 4 * np.exp(np.minimum(visit_times - shock_time, 0) / 3) + lactate_noise
    return {
        "time": visit_times,
        "severity": 0.1 + 0.9 * np.exp(np.minimum(visit_times - icu_time, 0) / 3),
        "lactate": np.where(rng.random(len(visit_times)) < 0.8, lactate.round(1), np.nan),
        "age": age,
        "sex": rng.choice(["f", "m"]),
        "icu": round(icu_time, 1) if icu_time < visit_times[-1] + 2 else None,
        "shock": round(shock_time, 1) if shock_time < visit_times[-1] + 2 else None,
        "discharged": visit_times[-1] + 2,
    }


def write_sampled_cohort(
    output_directory: Path,
    sample_series: SeriesSampler,
    patient_count: int,
    image_size: int,
    seed: int,
) -> Path:
    """Write PNG images and a manifest, and return the manifest's path.

    Each patient has one series, which `sample_series` generates.
    """
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    tables = []
    for patient_index in range(patient_count):
        rng = np.random.default_rng([seed, patient_index])
        chest = SyntheticChest(rng, image_size)
        table = pd.DataFrame(sample_series(rng))
        table["image"] = [
            f"images/{patient_index:05d}-{visit_index}.png" for visit_index in table.index
        ]
        for image_name, severity in zip(table["image"], table.pop("severity"), strict=True):
            Image.fromarray(chest.render_radiograph(severity)).save(output_directory / image_name)
        tables.append(table.assign(patient=f"patient-{patient_index:05d}"))
    pd.concat(tables).to_csv(output_directory / "manifest.csv", index=False)
    return output_directory / "manifest.csv"
