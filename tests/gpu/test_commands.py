"""Every command that uses a GPU, as a user runs it."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from tests.support import (
    CPU_ONLY_ENVIRONMENT,
    SMOKE_CONFIG_PATH,
    TRAJDIST_COMMAND,
    build_accelerate_command,
    copy_as_interrupted_run,
    flatten_weights,
    read_training_metrics,
    run_process,
    start_cuda_ranks,
    wait_for_process,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def run_on_gpu(*arguments):
    return run_process(*TRAJDIST_COMMAND, *arguments, env={})


def build_smoke_arguments(cohort, output_directory, *overrides):
    paths = [f"data.path={cohort.location}", f"out={output_directory}"]
    return [SMOKE_CONFIG_PATH, *paths, *overrides]


def test_accelerate_launch_uses_cuda_graphs_and_logs_utilization(cohort, tmp_path):
    arguments = build_smoke_arguments(cohort, tmp_path, "train.precision=bf16")
    launcher = build_accelerate_command(config_name="single_gpu")
    output = run_process(*launcher, "-m", "trajdist", "train", *arguments, env={})
    assert "Execution: CUDA graphs" in output
    records = read_training_metrics(tmp_path)
    assert [record["step"] for record in records] == list(range(1, 21))
    assert all(record["peak_memory_gb"] > 0 for record in records)
    assert all(record["model_tflops_per_s"] > 0 for record in records)


@pytest.mark.parametrize(
    ("execution_override", "uses_graphs"),
    [("train.compile=true", True), ("train.cuda_graphs=false", False)],
)
def test_deterministic_run_resumes_bit_identically(
    cohort, tmp_path, execution_override, uses_graphs
):
    overrides = ["train.deterministic=true", execution_override, "train.precision=bf16"]
    overrides += ["temporal.dropout=0.2", "align.method=paired"]
    original_run = tmp_path / "original"
    output = run_on_gpu("train", *build_smoke_arguments(cohort, original_run, *overrides))
    assert ("Execution: CUDA graphs" in output) == uses_graphs

    resumed_run = copy_as_interrupted_run(original_run, tmp_path / "resumed")
    arguments = build_smoke_arguments(cohort, resumed_run, *overrides)
    empty_cache_environment = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    output = run_process(*TRAJDIST_COMMAND, "train", *arguments, env=empty_cache_environment)
    assert "Resuming after step 10" in output
    assert torch.equal(flatten_weights(resumed_run), flatten_weights(original_run))


def test_evaluate_matches_the_cpu_on_one_and_two_ranks(finished_run, tmp_path):
    command = ["-m", "trajdist", "evaluate", finished_run, "--split", "train", "--out"]
    launchers = start_cuda_ranks(2, *command, tmp_path / "two", "--no-report")
    run_on_gpu(*command[2:], tmp_path / "one")
    run_process(
        *TRAJDIST_COMMAND, *command[2:], tmp_path / "cpu", "--no-report", env=CPU_ONLY_ENVIRONMENT
    )
    for launcher in launchers:
        wait_for_process(launcher)
    expected = pd.read_csv(tmp_path / "cpu/predictions.csv")
    for name in ("one", "two"):
        actual = pd.read_csv(tmp_path / name / "predictions.csv")
        pd.testing.assert_frame_equal(actual, expected, atol=1e-4)
    assert (tmp_path / "one/report.html").is_file()


def test_predict_matches_the_cpu(finished_run, manifest, tmp_path):
    command = ["predict", finished_run, manifest, "--out"]
    run_on_gpu(*command, tmp_path / "gpu.csv", "--heat-maps", tmp_path / "maps")
    run_process(*TRAJDIST_COMMAND, *command, tmp_path / "cpu.csv", env=CPU_ONLY_ENVIRONMENT)
    actual, expected = (pd.read_csv(tmp_path / name) for name in ("gpu.csv", "cpu.csv"))
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=1e-4)
    assert len(list((tmp_path / "maps").iterdir())) == len(actual)


def test_export_writes_a_model(finished_run, tmp_path):
    run_on_gpu("export", finished_run, "--out", tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size > 0


@pytest.mark.parametrize("command", ["train", "pretrain"])
def test_dry_run_uses_cuda_graphs(cohort, tmp_path, command):
    output = run_on_gpu(command, *build_smoke_arguments(cohort, tmp_path), "--test")
    assert "Execution: CUDA graphs" in output
    assert "GB on the cuda" in output


def test_study_with_cached_features_uses_cuda_graphs(cohort, tmp_path):
    overrides = ["train.freeze=[snapshot.backbone,temporal.backbone]", "train.steps=3"]
    overrides += ["study.seeds=2", "study.methods=[paired]", "study.workers=1"]
    run_on_gpu("study", *build_smoke_arguments(cohort, tmp_path, *overrides))
    logs = [path.read_text() for path in tmp_path.rglob("log.txt")]
    assert logs and all("Execution: CUDA graphs" in log for log in logs)


def test_sweep_uses_cuda_graphs_and_its_ensemble_matches_the_cpu(cohort, manifest, tmp_path):
    overrides = ["train.lr=[1e-3,3e-3]", "train.steps=3"]
    run_on_gpu("sweep", *build_smoke_arguments(cohort, tmp_path / "sweep", *overrides))
    trials = sorted((tmp_path / "sweep/trials").iterdir())
    assert len(trials) == 2
    assert all("Execution: CUDA graphs" in (trial / "log.txt").read_text() for trial in trials)

    command = ["predict", *trials, manifest, "--out"]
    run_on_gpu(*command, tmp_path / "gpu.csv")
    run_process(*TRAJDIST_COMMAND, *command, tmp_path / "cpu.csv", env=CPU_ONLY_ENVIRONMENT)
    actual, expected = (pd.read_csv(tmp_path / name) for name in ("gpu.csv", "cpu.csv"))
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=1e-4)


def test_demo_reaches_the_expected_auroc(tmp_path):
    run_on_gpu("demo", "--out", tmp_path / "demo")
    (metrics_path,) = tmp_path.rglob("metrics.json")
    assert json.loads(metrics_path.read_text())["all"]["auroc"] >= 0.85
