"""The reproducibility guarantee: each run in `cases.py` ends with its reference's weights."""

import json
import re
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from tests.support import build_smoke_config, flatten_weights, read_training_metrics
from tests.training.case_launcher import CaseLauncher
from tests.training.case_runner import read_execution_paths, read_logs
from tests.training.case_types import IN_PROCESS, Case, ExecutionPath, Expectation, Fault
from tests.training.cases import ADAMW, ALL_CASES, CPU_CASES, SGD, TWO_GPU_CASES
from tests.training.settings import COMMON_SETTINGS, GRADIENT_CLIP, STEPS, TOLERANCE
from trajdist.artifacts.weights import read_model_info
from trajdist.data.planner import BatchPlanner
from trajdist.training.initialization import build_seeded_model
from trajdist.training.metrics_logger import THROUGHPUT_METRIC_NAMES
from trajdist.training.setup import resolve_training_data

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("equivalence")]
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")

# About 10 times the error measured on a CPU, since emulated and native bf16 round differently.
BF16_TOLERANCE = 1e-2


def parametrize_cases(predicate=lambda case: True):
    """Parametrize a test's `case` with the rows of the table that satisfy `predicate`."""
    parameters = []
    for case in filter(predicate, ALL_CASES):
        marks = [] if case in CPU_CASES else [pytest.mark.gpu]
        if case in TWO_GPU_CASES:
            marks.append(needs_two_gpus)
        parameters.append(pytest.param(case, id=case.name, marks=marks))
    return pytest.mark.parametrize("case", parameters)


@pytest.fixture(scope="module")
def launcher(request, cohort_settings, tmp_path_factory):
    selected_cases = [
        item.callspec.params["case"]
        for item in request.session.items
        if item.path == request.path and "case" in item.fixturenames
    ]
    gpu_count = torch.cuda.device_count()
    runnable_cases = [case for case in selected_cases if gpu_count > 1 or case not in TWO_GPU_CASES]
    output_directory = tmp_path_factory.mktemp("equivalence")
    with closing(CaseLauncher(runnable_cases, cohort_settings, output_directory)) as case_launcher:
        yield case_launcher


def compute_relative_error(run_directory, reference_directory):
    """Return the distance between two runs' weights, relative to the reference's whole update."""
    spec = read_model_info(reference_directory / "model.safetensors").spec
    initial_model = build_seeded_model(spec, COMMON_SETTINGS["seed"], download_weights=False)
    initial_model.prepare_fine_tuning()
    expected_weights = flatten_weights(reference_directory)
    update = expected_weights - flatten_weights(initial_model.state_dict())
    error = float((flatten_weights(run_directory) - expected_weights).norm() / update.norm())
    print(f"{run_directory.name}: {error:.1e}")
    return error


def assert_same_training_metrics(run_directory, reference_directory, absolute_tolerance):
    actual_records = read_training_metrics(run_directory)
    expected_records = read_training_metrics(reference_directory)
    assert [record["step"] for record in actual_records] == list(range(1, STEPS + 1))
    for actual, expected in zip(actual_records, expected_records, strict=True):
        for key in expected.keys() - set(THROUGHPUT_METRIC_NAMES):
            assert actual[key] == pytest.approx(expected[key], 1e-3, absolute_tolerance), key


def read_last_validation(run_directory):
    """Return the metrics of the last validation by population, or {} if there was none."""
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    validations = [record["validation"] for record in records if "validation" in record]
    return validations[-1] if validations else {}


def assert_same_validation(run_directory, reference_directory):
    actual = read_last_validation(run_directory)
    for population, metrics in read_last_validation(reference_directory).items():
        for name, value in metrics.items():
            expected = None if value is None else pytest.approx(value, rel=1e-3)
            assert actual[population][name] == expected, (population, name)


@pytest.mark.parametrize("world_size", [2, 3])
def test_planned_steps_cover_the_edge_cases(edge_case_cohort, world_size):
    config = build_smoke_config(edge_case_cohort, overrides=COMMON_SETTINGS)
    planners = [
        BatchPlanner(resolve_training_data(config, [edge_case_cohort]), config, rank, world_size)
        for rank in range(world_size)
    ]
    rank_plans = [planner.plan_training_steps(range(STEPS)) for planner in planners]
    step_plans = list(zip(*rank_plans, strict=True))
    # Both lists are indexed by step, and then by rank.
    row_counts = [plans[0].rank_row_counts for plans in step_plans]
    has_trajectory = [
        [plan.cohort_slices[0].selection.in_trajectory.any() for plan in plans]
        for plans in step_plans
    ]

    assert any(0 < counts.min() < counts.max() for counts in row_counts), "unequal loads"
    assert any(counts.min() == 0 for counts in row_counts), "a rank with no patient"
    assert any(
        any(flags) and not all(flags) and counts.min() > 0
        for flags, counts in zip(has_trajectory, row_counts, strict=True)
    ), "a rank with patients and no trajectory"
    assert any(not any(flags) for flags in has_trajectory), "a step with no trajectory"
    last_batch_patients = planners[0].sources[0].sampler.get_step_patients(2)[0]
    assert len(last_batch_patients) < config.train.batch_size, "a short last batch"
    assert len(edge_case_cohort.get_split_shards("train")) < world_size


@pytest.mark.parametrize("workload", [SGD, ADAMW], ids=lambda workload: workload.name)
def test_reference_clips_every_step_and_validates(launcher, workload):
    run_directory = launcher.get_run_directory(Case(IN_PROCESS, "ddp", workload))
    records = read_training_metrics(run_directory)
    assert min(record["grad_norm"] for record in records) > GRADIENT_CLIP
    assert read_last_validation(run_directory)


@parametrize_cases()
def test_case_uses_its_execution_path(launcher, case):
    used_path = read_execution_paths(launcher.get_run_directory(case))
    assert case.path in used_path
    assert not case.forbidden_path & used_path
    if "train.micro_batch" in case.settings:
        assert ExecutionPath.MICRO_BATCHES in used_path


@parametrize_cases(lambda case: case.expectation is Expectation.CLOSE)
def test_weights_and_metrics_match_the_reference(launcher, case):
    directories = launcher.get_run_directory(case), launcher.get_run_directory(case.reference)
    assert compute_relative_error(*directories) < TOLERANCE[case.workload.optimizer]
    # Other workloads can log terms that are zero up to rounding.
    absolute_tolerance = 1e-12 if case.workload in (SGD, ADAMW) else 1e-5
    assert_same_training_metrics(*directories, absolute_tolerance)
    assert_same_validation(*directories)


@parametrize_cases(lambda case: case.expectation is Expectation.IDENTICAL)
def test_resumed_run_is_bit_identical(launcher, case):
    resumed_directory = launcher.get_run_directory(case)
    original_directory = launcher.get_run_directory(case.reference)
    assert torch.equal(flatten_weights(resumed_directory), flatten_weights(original_directory))


@parametrize_cases(lambda case: case.expectation is Expectation.BF16_CLOSE)
def test_bf16_differs_from_fp32_by_rounding_only(launcher, case):
    directories = launcher.get_run_directory(case), launcher.get_run_directory(case.reference)
    assert TOLERANCE["sgd"] < compute_relative_error(*directories) < BF16_TOLERANCE


@parametrize_cases(lambda case: case.expectation is Expectation.DIFFERENT)
def test_per_rank_means_exceed_the_tolerance(launcher, case):
    directories = launcher.get_run_directory(case), launcher.get_run_directory(case.reference)
    assert compute_relative_error(*directories) > 10 * TOLERANCE["sgd"]


@parametrize_cases(lambda case: case.resumes_from)
def test_resumed_run_repeats_only_the_steps_after_its_checkpoint(launcher, case):
    run_directory = launcher.get_run_directory(case)
    assert "Resuming after step 2 of 5" in read_logs(run_directory)
    records = read_training_metrics(run_directory)
    source_records = read_training_metrics(launcher.get_run_directory(case.resumes_from))
    assert [record["step"] for record in records] == [1, 2, 3, 4, 5]
    # A step that ran again has another measured speed.
    is_copied = [
        record["images_per_s"] == source_record["images_per_s"]
        for record, source_record in zip(records, source_records, strict=True)
    ]
    assert is_copied == [True, True, False, False, False]


@parametrize_cases(lambda case: case.workload == ADAMW and not case.resumes_from)
def test_best_weights_and_optimizer_state_match_the_reference(launcher, case):
    directories = launcher.get_run_directory(case), launcher.get_run_directory(case.reference)
    for filename in ("best.safetensors", f"checkpoints/step-{STEPS:09d}/optimizer.safetensors"):
        actual, expected = (load_file(directory / filename) for directory in directories)
        actual_types = {name: (tensor.shape, tensor.dtype) for name, tensor in actual.items()}
        expected_types = {name: (tensor.shape, torch.float32) for name, tensor in expected.items()}
        assert actual_types == expected_types
        difference = flatten_weights(actual) - flatten_weights(expected)
        assert difference.norm() <= 1e-3 * flatten_weights(expected).norm()


@parametrize_cases(lambda case: ExecutionPath.GRAPHS in case.path)
def test_log_reports_graphs_and_the_fraction_of_eager_steps(launcher, case):
    logs = read_logs(launcher.get_run_directory(case))
    assert "Execution: CUDA graphs" in logs
    if ExecutionPath.EAGER in case.path:
        assert re.search(r"Execution: CUDA graphs.*% of steps are eager", logs)


@parametrize_cases(lambda case: case.settings.get("train.cuda_graphs") is False)
def test_log_reports_that_graphs_are_disabled(launcher, case):
    logs = read_logs(launcher.get_run_directory(case))
    assert "eager steps, because train.cuda_graphs is false" in logs


@parametrize_cases(lambda case: case.fault is Fault.CAPTURE_FAILURE)
def test_capture_failure_on_one_rank_is_reported_once(launcher, case):
    logs = read_logs(launcher.get_run_directory(case))
    assert logs.count("without CUDA graphs") == 1
    assert "injected failure\n" in logs
    assert "eager steps, because the graphs failed their check" in logs


@parametrize_cases(lambda case: ExecutionPath.COMPILED in case.path)
def test_compilation_is_reported_and_builds_kernels(launcher, case):
    logs = read_logs(launcher.get_run_directory(case))
    step_type = "CUDA graphs" if ExecutionPath.GRAPHS in case.path else "eager steps"
    assert re.search(f"Execution: {step_type} with .*compiled backbones", logs)
    if case.layout.device == "cpu":
        assert list(launcher.kernel_cache_directory.glob("*/*.so"))
