"""The commands that users type, with the shipped Accelerate files, on CPU ranks."""

import json
import re
import shutil

import pandas as pd
import pytest

from tests.support import (
    SMOKE_CONFIG_PATH,
    build_accelerate_command,
    build_smoke_config,
    build_torchrun_command,
    find_free_port,
    flatten_weights,
    get_shard_path,
    invoke_cli,
    read_training_metrics,
    run_forked_process,
    run_process,
    start_forked_process,
    train_in_process,
    wait_for_process,
)
from trajdist.cohort.reader import Cohort
from trajdist.data.planner import BatchPlanner
from trajdist.distributed import runtime
from trajdist.errors import TrajdistError
from trajdist.training.setup import resolve_training_data

MODULE_ARGUMENTS = ["-m", "trajdist"]
STEP_COUNT = 3


@pytest.fixture
def train_arguments(cohort, tmp_path):
    path_settings = [f"data.path={cohort.location}", f"out={tmp_path / 'run'}"]
    return [
        *MODULE_ARGUMENTS,
        "train",
        SMOKE_CONFIG_PATH,
        *path_settings,
        f"train.steps={STEP_COUNT}",
    ]


@pytest.fixture(scope="module")
def reference_run(cohort, tmp_path_factory):
    return train_in_process(
        build_smoke_config(cohort, tmp_path_factory.mktemp("plain"), {"train.steps": STEP_COUNT})
    )


def assert_same_run(actual_run, expected_run):
    for actual, expected in zip(
        read_training_metrics(actual_run), read_training_metrics(expected_run), strict=True
    ):
        assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    assert (flatten_weights(actual_run) - flatten_weights(expected_run)).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("config", "runtime_description"),
    [
        ("single_gpu", "(cpu, fp32)"),
        ("multi_gpu", "(2 × cpu, ddp, fp32)"),
        ("zero2", "(2 × cpu, zero2, fp32)"),
        ("zero3", "(2 × cpu, zero3, fp32)"),
    ],
)
@pytest.mark.slow
def test_each_accelerate_config_matches_the_single_process_run(
    train_arguments, reference_run, tmp_path, config, runtime_description
):
    # New interpreters also cover reading the launcher's command line, and DeepSpeed's imports.
    run_command = run_process if config in ("single_gpu", "zero3") else run_forked_process
    output = run_command(*build_accelerate_command(config_name=config), *train_arguments)
    assert output.count(runtime_description) == 1
    assert "\x1b" not in output
    assert_same_run(tmp_path / "run", reference_run)


@pytest.mark.slow
def test_two_nodes_match_the_single_process_run(train_arguments, reference_run, tmp_path):
    port = find_free_port()
    options = ["--num_processes", 2, "--machine_rank"]
    processes = [
        start_forked_process(
            *build_accelerate_command(*options, rank, config_name="multi_node", port=port),
            *train_arguments,
        )
        for rank in range(2)
    ]
    outputs = [wait_for_process(process) for process in processes]
    assert "(2 × cpu, ddp, fp32)" in outputs[0]
    assert_same_run(tmp_path / "run", reference_run)


@pytest.mark.slow
def test_evaluation_is_the_same_on_three_ranks(reference_run, tmp_path):
    invoke_cli("evaluate", reference_run, "--out", tmp_path / "one")
    run_forked_process(
        *build_torchrun_command(3),
        *MODULE_ARGUMENTS,
        "evaluate",
        reference_run,
        "--out",
        tmp_path / "three",
    )
    single_rank, three_ranks = (
        pd.read_csv(tmp_path / name / "predictions.csv") for name in ("one", "three")
    )
    pd.testing.assert_frame_equal(single_rank, three_ranks, atol=1e-6)
    single_rank, three_ranks = (
        json.loads((tmp_path / name / "metrics.json").read_text()) for name in ("one", "three")
    )
    assert three_ranks["trajectory"] == pytest.approx(single_rank["trajectory"], abs=1e-5)


@pytest.mark.slow
def test_an_error_on_one_rank_terminates_all_ranks(train_arguments, cohort, tmp_path):
    cohort_copy = Cohort(shutil.copytree(cohort.location, tmp_path / "copy"))
    config = build_smoke_config(cohort_copy, overrides={"train.batch_size": 2})
    (plan,) = BatchPlanner(
        resolve_training_data(config, [cohort_copy]), config, rank=1, world_size=2
    ).plan_training_steps([1])
    with get_shard_path(cohort_copy).open("r+b") as shard:
        shard.seek(cohort_copy.byte_offsets[plan.cohort_slices[0].selection.rows[0]])
        shard.write(b"corrupt")
    settings = [f"data.path={cohort_copy.location}", "train.batch_size=2"]
    output = run_forked_process(
        *build_torchrun_command(2), *train_arguments, *settings, expect_success=False
    )
    shard_pattern = re.escape(str(get_shard_path(cohort_copy)))
    assert re.search(f"error on rank 1: the shard {shard_pattern} is corrupt", output)
    assert "[rank0]: Traceback" not in output
    assert "too small to keep 2 ranks busy" in output


@pytest.mark.slow
def test_a_world_size_below_the_requested_one_is_rejected(train_arguments, tmp_path):
    output = run_process(  # the check reads the launcher's command line
        *build_accelerate_command("--cpu", "--num_processes", 2),
        *train_arguments,
        expect_success=False,
    )
    assert "requests 2 processes, but the world size is 1" in output
    assert not (tmp_path / "run").exists()


ZERO2_ENVIRONMENT = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}


@pytest.mark.parametrize(
    ("environment", "strategy", "message"),
    [
        ({}, "zero2", "this process has no launcher"),
        (ZERO2_ENVIRONMENT, "zero3", "is zero3, but the launcher requests zero2"),
        (ZERO2_ENVIRONMENT, "ddp", "is ddp, but the launcher requests zero2"),
        (
            ZERO2_ENVIRONMENT | {"ACCELERATE_GRADIENT_CLIPPING": "5"},
            "null",
            "counterpart of train.clip",
        ),
        (
            ZERO2_ENVIRONMENT | {"ACCELERATE_DEEPSPEED_CONFIG_FILE": "absent.json"},
            "null",
            "absent.json",
        ),
        ({"ACCELERATE_USE_FSDP": "true"}, "null", "FSDP"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, "null", "requests fp16"),
        ({"ACCELERATE_MIXED_PRECISION": "bf16"}, "null", "train.precision is fp32"),
        ({"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "null", "train.micro_batch"),
    ],
)
def test_launcher_settings_that_conflict_with_the_config_are_rejected(
    cohort, monkeypatch, environment, strategy, message
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TrajdistError, match=message):
        runtime.initialize_runtime(
            build_smoke_config(cohort, overrides={"train.strategy": strategy}).train
        )
