"""A cohort of any size for timing, made of random crops of a few source radiographs."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from trajdist.utils.parallel import open_process_pool

MIN_CROP_FRACTION = 0.7


def write_cropped_cohort(
    source_paths: Sequence[Path],
    directory: Path,
    visit_counts: Sequence[int],
    image_size: int,
    seed: int,
) -> Path:
    """Write grayscale PNGs and a manifest with arbitrary labels, and return the manifest's path."""
    directory.mkdir(parents=True, exist_ok=True)
    patients = np.repeat(np.arange(len(visit_counts)), visit_counts)
    manifest = pd.DataFrame({"patient": patients, "label": patients % 2})
    manifest["time"] = manifest.groupby("patient").cumcount()
    manifest["image"] = [f"{index}.png" for index in manifest.index]
    write_crop = partial(_write_crop, source_paths, directory, image_size, seed)
    with open_process_pool() as pool:
        list(pool.map_items(write_crop, manifest.index, 50))
    manifest_path = directory / "manifest.csv"
    manifest.to_csv(manifest_path, index=False)
    return manifest_path


def _write_crop(
    source_paths: Sequence[Path], directory: Path, image_size: int, seed: int, index: int
) -> None:
    """Write image `index` of the cohort. The images cycle through `source_paths`."""
    rng = np.random.default_rng([seed, index])
    image = _read_grayscale_image(source_paths[index % len(source_paths)])
    crop_size = image.size * rng.uniform(MIN_CROP_FRACTION, 1, 2)
    top_left = (image.size - crop_size) * rng.uniform(size=2)
    crop = image.resize((image_size, image_size), box=(*top_left, *(top_left + crop_size)))
    crop.save(directory / f"{index}.png", compress_level=1)


@cache
def _read_grayscale_image(path: Path) -> Image.Image:
    """Decode `path` to 8-bit grayscale, once per process."""
    return Image.open(path).convert("L")
