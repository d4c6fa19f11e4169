"""Benchmarks of how each command's time and memory scale with the cohort and with the model.

The large cohort has ten times the patients, and its longest history is ten times as long. The
images are in colour. Both cohorts use the model of configs/smoke.yaml, which is too small to mask
other costs.
"""

from collections.abc import Iterator
from pathlib import Path

from harness import (
    BASE_CONFIG_PATH,
    TRAJDIST_COMMAND,
    BenchmarkRound,
    Measurement,
    ResourceUsage,
    measure_command,
)
from PIL import Image, ImageOps

from trajdist.artifacts.weights import read_model_info
from trajdist.synthetic.progression import sample_visit_counts, write_synthetic_cohort

SMOKE_CONFIG_PATH = BASE_CONFIG_PATH.with_name("smoke.yaml")
# The small cohort has about 1,000 images.
PATIENT_COUNT = 300
MAX_VISIT_COUNT = 200
IMAGE_SIZE = 96


def measure_data_scaling(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Measure every command on a small cohort and on one that is ten times larger."""
    small_usages = dict(_measure_all_commands(benchmark_round, scale=1))
    large_usages = dict(_measure_all_commands(benchmark_round, scale=10))
    for command_name in small_usages:
        yield from _to_measurements(f"{command_name}, small", small_usages[command_name])
        yield from _to_measurements(f"{command_name}, large", large_usages[command_name])


def measure_model_scaling(benchmark_round: BenchmarkRound) -> Iterator[Measurement]:
    """Measure resuming and exporting, whose costs depend on the model and not on the data."""
    for model_name, config_path in {"smoke": SMOKE_CONFIG_PATH, "base": BASE_CONFIG_PATH}.items():
        run_directory = benchmark_round.directory / model_name
        train_arguments = ["train", config_path, *benchmark_round.config_overrides]
        train_arguments += [f"out={run_directory}", "train.batch_size=1", "train.compile=false"]
        _measure_trajdist(*train_arguments, "train.steps=1")
        usage = _measure_trajdist(*train_arguments, "train.steps=2")
        yield from _to_measurements(f"resume, {model_name} model", usage)
        usage = _measure_trajdist("export", run_directory, "--out", run_directory / "model.onnx")
        yield from _to_measurements(f"export, {model_name} model", usage)


def _measure_all_commands(
    benchmark_round: BenchmarkRound, scale: int
) -> Iterator[tuple[str, ResourceUsage]]:
    """Yield each command's name and resource usage, on `scale` times the small cohort's data."""
    directory = benchmark_round.directory / f"{scale}x"
    manifest_path = _write_colour_cohort(directory, scale, benchmark_round.seed)
    cohort_directory = directory / "cohort"
    run_directory = directory / "run"
    config_arguments = [
        SMOKE_CONFIG_PATH,
        f"data.path={cohort_directory}",
        "train.epochs=1",
        "train.batch_size=16",
        "log.every=10",
        "validation.every=null",
        "checkpoint.every=1000",
        "train.compile=false",
    ]
    train_arguments = ["train", *config_arguments, f"out={run_directory}"]

    pack_options = ["--out", cohort_directory, "--size", IMAGE_SIZE, "--folds", 2]
    yield "pack", _measure_trajdist("pack", manifest_path, *pack_options)
    yield "inspect", _measure_trajdist("inspect", cohort_directory)
    pretrain_override = f"out={directory / 'pretrained'}"
    yield "pretrain", _measure_trajdist("pretrain", *config_arguments, pretrain_override)
    yield "train", _measure_trajdist(*train_arguments)
    completed_steps = read_model_info(run_directory / "model.safetensors").step
    resume_overrides = ["train.epochs=null", f"train.steps={completed_steps + 1}"]
    yield "resume", _measure_trajdist(*train_arguments, *resume_overrides)
    yield "evaluate", _measure_trajdist("evaluate", run_directory, "--split", "train")
    predict_options = ["--out", directory / "predictions.csv"]
    yield "predict", _measure_trajdist("predict", run_directory, manifest_path, *predict_options)
    yield "export", _measure_trajdist("export", run_directory, "--out", directory / "model.onnx")
    study_overrides = [
        "train.freeze=[snapshot.backbone, temporal.backbone]",
        "study.methods=[paired]",
        "study.seeds=2",
        f"out={directory / 'study'}",
    ]
    yield "study", _measure_trajdist("study", *config_arguments, *study_overrides)


def _write_colour_cohort(directory: Path, scale: int, seed: int) -> Path:
    """Write colour images and their manifest, and return the manifest's path."""
    visit_counts = [MAX_VISIT_COUNT * scale, *sample_visit_counts(PATIENT_COUNT * scale, seed)]
    manifest_path = write_synthetic_cohort(directory, visit_counts, IMAGE_SIZE, seed)
    for image_path in (directory / "images").iterdir():
        ImageOps.colorize(Image.open(image_path), "navy", "pink").save(image_path, compress_level=1)
    return manifest_path


def _measure_trajdist(*arguments: object) -> ResourceUsage:
    """Run the trajdist command line with `arguments`, and return its resource usage."""
    return measure_command(*TRAJDIST_COMMAND, *arguments)


def _to_measurements(name: str, usage: ResourceUsage) -> Iterator[Measurement]:
    """Yield the time and the memory in `usage`, with `name` as their prefix."""
    yield Measurement(f"{name}, time", usage.seconds, " s")
    yield Measurement(f"{name}, memory", usage.peak_memory_gb, " GB")
