"""A benchmark of the data loader alone, in CPU time summed over all of its threads."""

import time
from collections.abc import Iterable, Iterator, Sized

import torch
import webdataset as wds
from harness import BASE_CONFIG_PATH, BenchmarkRound, Measurement
from PIL import Image
from stock_recipe import PATIENTS_PER_STEP, collate_patients, transform_sample
from torchvision.transforms.v2.functional import pil_to_tensor

from trajdist.config.loading import load_config
from trajdist.data.batch import Batch
from trajdist.data.loader import load_batches
from trajdist.data.planner import BatchPlanner
from trajdist.data.transforms import augment_images, to_model_input
from trajdist.training.setup import resolve_training_data
from trajdist.utils.allocator import configure_malloc_retention

STEP_COUNT = 50


def compare_with_webdataset(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Compare trajdist's loader with WebDataset and PIL.

    trajdist augments on the device, so the loaders are compared with and without augmentation.
    """
    config = load_config(BASE_CONFIG_PATH, [*benchmark_round.config_overrides, "data.workers=0"])
    training_data = resolve_training_data(config, [benchmark_round.cohort])
    planner = BatchPlanner(training_data, config, rank=0, world_size=1)
    original_thread_count = torch.get_num_threads()
    configure_malloc_retention()
    torch.set_num_threads(1)

    def load_trajdist_batches() -> Iterator[Batch]:
        """Return an iterator over `STEP_COUNT` batches from trajdist's loader."""
        steps = range(STEP_COUNT)
        return load_batches(planner.plan_training_steps, steps, config, torch.device("cpu"))

    png_shard_path = _write_png_shard(benchmark_round)
    stock_shard_pattern = benchmark_round.stock_shard_pattern
    baseline_read_rate = _measure_images_per_cpu_second(
        torch.stack([pil_to_tensor(image) for key, image in sample.items() if key.endswith("png")])
        for sample in _open_webdataset(png_shard_path, "pill")
    )
    stock_patients = map(transform_sample, _open_webdataset(stock_shard_pattern, "pil"))
    stock_batches = wds.filters.batched(PATIENTS_PER_STEP, collate_patients)(stock_patients)
    stock_rate = _measure_images_per_cpu_second(batch["snapshots"] for batch in stock_batches)
    read_rate = _measure_images_per_cpu_second(batch.images for batch in load_trajdist_batches())
    augmented_rate = _measure_images_per_cpu_second(
        augment_images(to_model_input(batch.images, 224), batch.random_values, config.augment)
        for batch in load_trajdist_batches()
    )
    torch.set_num_threads(original_thread_count)

    yield Measurement("loader, throughput", read_rate, " images/s per core")
    speedup = read_rate / baseline_read_rate
    yield Measurement("loader, speedup over WebDataset and PIL", speedup, minimum=5)
    speedup = augmented_rate / stock_rate
    yield Measurement("loader with augmentation, speedup over the stock recipe", speedup)


def _open_webdataset(shard_pattern: str, decoder: str) -> wds.WebDataset:
    """Return `STEP_COUNT` steps of samples. `decoder` is "pil" for RGB or "pill" for grayscale."""
    samples = wds.WebDataset(shard_pattern, shardshuffle=False).decode(decoder)
    return samples.repeat().with_epoch(STEP_COUNT * PATIENTS_PER_STEP)


def _write_png_shard(benchmark_round: BenchmarkRound) -> str:
    """Write the cohort's packed grayscale pixels as one shard of PNGs, and return its path."""
    cohort = benchmark_round.cohort
    shard_path = str(benchmark_round.directory / "same-pixels.tar")
    with wds.TarWriter(shard_path) as shard:
        for patient in cohort.get_split_patients("train"):
            images = cohort.read_images(cohort.get_patient_rows(patient[None]))
            fields = {
                f"{index}.png": Image.fromarray(pixels[0]) for index, pixels in enumerate(images)
            }
            shard.write({"__key__": str(patient), **fields})
    return shard_path


def _measure_images_per_cpu_second(batches: Iterable[Sized]) -> float:
    """Consume `batches`, and return their image count divided by the process's CPU time."""
    start_time = time.process_time()
    return sum(map(len, batches)) / (time.process_time() - start_time)
