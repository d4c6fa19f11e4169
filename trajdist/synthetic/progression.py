"""A synthetic cohort of chest radiographs, in which some patients' disease progresses.

Anatomy varies by patient, and position, exposure and noise vary by visit. Each patient has
`OPACITY_COUNT` opacities. If the patient's outcome is 1, their size and density increase with time.
"""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trajdist.imaging.depth import Pixels

OPACITY_COUNT = 3


def sample_visit_counts(patient_count: int, seed: int) -> list[int]:
    """Sample a visit count for each patient from a geometric distribution with p = 0.35."""
    counts: list[int] = np.random.default_rng(seed).geometric(0.35, patient_count).tolist()
    return counts


def write_synthetic_cohort(
    output_directory: Path, visit_counts: Sequence[int], image_size: int, seed: int
) -> Path:
    """Write PNG images and a manifest, and return the manifest's path.

    Each patient's label is 1 with probability 0.5, in which case their opacities grow with time.

    Args:
        output_directory: Receives `manifest.csv` and the directory `images`.
        visit_counts: The number of visits of each patient. Each visit has one image.
        image_size: The side of each image, in pixels.
        seed: The random seed.
    """
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    manifest_path = output_directory / "manifest.csv"
    with manifest_path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["patient", "time", "image", "label"])
        for patient_index, visit_count in enumerate(visit_counts):
            rng = np.random.default_rng([seed, patient_index])
            outcome = int(rng.random() < 0.5)
            for day, pixels in _generate_visits(rng, visit_count, outcome, image_size):
                image_name = f"images/{patient_index:05d}-{day:04d}.png"
                Image.fromarray(pixels).save(output_directory / image_name)
                writer.writerow([f"patient-{patient_index:05d}", day, image_name, outcome])
    return manifest_path


def _generate_visits(
    rng: np.random.Generator, visit_count: int, outcome: int, image_size: int
) -> Iterator[tuple[int, Pixels]]:
    """Yield the day and the image of each of one patient's visits.

    Visits are 1 to 7 days apart. The severity increases if `outcome` is 1, and is constant if 0.
    """
    chest = SyntheticChest(rng, image_size)
    initial_severity = rng.uniform(0.2, 0.7) if outcome else rng.uniform(0, 0.3)
    growth_per_day = rng.uniform(0.02, 0.06) * outcome
    day = 0
    for _ in range(visit_count):
        yield day, chest.render_radiograph(min(initial_severity + growth_per_day * day, 1.0))
        day += int(rng.integers(1, 8))


class SyntheticChest:
    """One patient's random anatomy, from which radiographs are rendered."""

    def __init__(self, rng: np.random.Generator, image_size: int) -> None:
        self.rng, self.image_size = rng, image_size
        self.lung_width, self.lung_height = rng.uniform(0.26, 0.34), rng.uniform(0.55, 0.7)
        lung_centres = np.outer(rng.choice([-0.42, 0.42], OPACITY_COUNT), [1, 0])
        self.opacity_centres = (
            rng.uniform([-0.1, -0.4], [0.1, 0.4], (OPACITY_COUNT, 2)) + lung_centres
        )

    def render_radiograph(self, severity: float) -> Pixels:
        """Render one visit as an array [image_size, image_size]. `severity` is in [0, 1]."""
        rng, size = self.rng, self.image_size
        y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j] + rng.normal(0, 0.03, (2, 1, 1))
        body = compute_ellipse_mask(x / 0.92, y / 1.2)
        lungs = compute_ellipse_mask((np.abs(x) - 0.42) / self.lung_width, y / self.lung_height)
        ribs = np.sin(22 * (y + 0.3 * x**2))
        opacity = sum(
            np.exp(-((x - centre_x) ** 2 + (y - centre_y) ** 2) / (0.08 + 0.2 * severity) ** 2)
            for centre_x, centre_y in self.opacity_centres
        )
        image = 0.7 * body - lungs * (0.5 - 0.04 * ribs - 0.5 * np.tanh(1.5 * severity * opacity))
        image = image * rng.uniform(0.9, 1.1) + rng.normal(0, 0.02, image.shape)
        return np.asarray(np.rint(255 * image.clip(0, 1)), dtype=np.uint8)


def compute_ellipse_mask(x: NDArray[np.float64], y: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a mask that is 1 inside the unit circle and 0 outside, with a smooth edge.

    Dividing the coordinates `x` and `y` by two radii gives an ellipse.
    """
    mask: NDArray[np.float64] = 0.5 - 0.5 * np.tanh(12 * (np.hypot(x, y) - 1))
    return mask
