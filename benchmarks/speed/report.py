"""The time of `evaluate`'s report, on as many images and findings as ChestX-ray14 has."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from harness import (
    BASE_CONFIG_PATH,
    TRAJDIST_COMMAND,
    BenchmarkRound,
    Measurement,
    compute_visit_counts,
    measure_command,
    time_call,
)
from PIL import Image

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.evaluation.ensemble import score_run
from trajdist.evaluation.evaluate import write_evaluation
from trajdist.evaluation.output_directory import EvaluationDirectory
from trajdist.evaluation.setup import EvaluationOptions, open_evaluation
from trajdist.inference.predictor import get_default_device

IMAGE_COUNT = 100_000
DEVELOPMENT_IMAGE_COUNT = 10_000
IMAGE_SIZE = 32
PREVALENCES = np.geomspace(0.18, 0.002, 14)  # ChestX-ray14's range


def measure_large_report(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Time all that follows scoring: the statistics, the prediction files and the pages."""
    directory = benchmark_round.directory / "report"
    generator = np.random.default_rng(benchmark_round.seed)
    for name, count in {"development": DEVELOPMENT_IMAGE_COUNT, "other": IMAGE_COUNT}.items():
        manifest_path = _write_cohort(directory / name, count, generator)
        options = ["--size", IMAGE_SIZE, "--patient-namespace", name, "--no-detect-copies"]
        options += ["--keep", "age", "--keep", "sex", "--keep", "view"]
        options += ["--out", directory / name / "cohort"]
        measure_command(*TRAJDIST_COMMAND, "pack", manifest_path, *options)
    overrides = [f"data.path={directory / 'development/cohort'}", f"data.image_size={IMAGE_SIZE}"]
    config_path, run_directory = BASE_CONFIG_PATH.with_name("smoke.yaml"), directory / "run"
    measure_command(*TRAJDIST_COMMAND, "train", config_path, *overrides, f"out={run_directory}")
    options = EvaluationOptions("all", str(directory / "other/cohort"))
    setup = open_evaluation([RunDirectory(run_directory)], options)
    scored = score_run(setup.first, setup.cohort.get_split_patients("all"), get_default_device())
    thresholds = setup.first.model_info.calibration.thresholds
    output_directory = EvaluationDirectory(directory / "results")
    seconds = time_call(
        lambda: write_evaluation(setup, scored, thresholds, lambda: output_directory, True)
    )
    name = f"report on {IMAGE_COUNT:,} images with {len(PREVALENCES)} findings"
    yield Measurement(name, seconds, " s", maximum=60)


def _write_cohort(directory: Path, image_count: int, generator: np.random.Generator) -> Path:
    """Write noise images with random findings and clinical columns. Return the manifest's path."""
    directory.mkdir(parents=True)
    visit_counts = generator.permutation(compute_visit_counts(image_count))
    patients = np.repeat(np.arange(len(visit_counts)), visit_counts)[:image_count]
    names = np.array([f"finding {letter}" for letter in "abcdefghijklmn"])
    has_findings = generator.random((image_count, len(names))) < PREVALENCES
    table = pd.DataFrame(
        {
            "patient": patients,
            "time": np.arange(image_count),
            "image": [f"{index}.png" for index in range(image_count)],
            "label": ["|".join(names[mask]) or "none" for mask in has_findings],
            "age": generator.integers(18, 90, len(visit_counts))[patients],
            "sex": generator.choice(["F", "M"], len(visit_counts))[patients],
            "view": generator.choice(["AP", "PA"], image_count),
        }
    )
    for image_name in table["image"]:
        pixels = generator.integers(256, size=(IMAGE_SIZE, IMAGE_SIZE), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / image_name, compress_level=0)
    table.to_csv(directory / "manifest.csv", index=False)
    return directory / "manifest.csv"
