"""Train cases in this process, and record the execution paths that they use.

Usage: `python -m tests.training.case_runner JOBS.pickle`, as a plain process or as a rank. One
launch trains many cases, because starting the ranks takes longer than a run does.
"""

import gc
import os
import pickle
import sys
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from accelerate.state import AcceleratorState
from torch.nn import functional

from tests.support import SMOKE_CONFIG_PATH, copy_as_interrupted_run
from tests.training.case_types import ExecutionPath, Fault
from tests.training.recording import use_recordings
from trajdist.config.loading import load_config
from trajdist.data import buckets
from trajdist.distributed import collectives
from trajdist.distributed.runtime import initialize_runtime
from trajdist.models.encoders import cpu_kernels
from trajdist.models.encoders.backbone import Backbone
from trajdist.objectives.alignment import MMDAlignment
from trajdist.registry import ALIGNMENTS
from trajdist.training import compilation
from trajdist.training.cuda_graphs import CapturedStep
from trajdist.training.train import run_training
from trajdist.training.train_module import TrainModule

# The fork server imports Accelerate's CLI, which imports transformers.
PRELOADED_MODULE_NAMES = {"transformers"} if "tests.preload" in sys.modules else set()


class PerRankMMD(MMDAlignment):
    """The usual mistake: each rank aligns its own two means, and the losses are averaged."""

    def compute_local_sums(self, snapshots, trajectories, pairs):
        local_sums = super().compute_local_sums(snapshots, trajectories, pairs)
        return {"mmd": super().compute_loss(local_sums) / collectives.get_world_size()}

    def compute_loss(self, totals):
        return totals["mmd"]


def apply_case_patches(case, stack):
    """Adapt the trainer to the tiny runs and inject `case.fault`, until `stack` closes."""
    # ZeRO-3 replaces `functional.linear` for the rest of the process. That reorders the gradients
    # in a later DDP run's buckets, and so changes how a sum over three ranks is rounded.
    stack.enter_context(patch.object(functional, "linear", functional.linear))
    # With few buckets, one graph serves several steps.
    stack.enter_context(patch.object(buckets, "BUCKET_COUNT", 2))
    if case.layout.launcher == "torchrun":  # groups of 4 images, so that a batch has several
        stack.enter_context(patch.object(compilation, "MAX_PIXELS_PER_GROUP", 4 * 32**2))
    attempts_capture = ExecutionPath.GRAPHS in case.path or case.fault is Fault.CAPTURE_FAILURE
    if attempts_capture and case.layout.device == "cpu":
        use_recordings(stack)
    if case.fault is Fault.PER_RANK_MEANS:
        stack.enter_context(patch.dict(ALIGNMENTS._components, {"linear": PerRankMMD}))
    is_last_rank = collectives.get_rank() == collectives.get_world_size() - 1
    if case.fault is Fault.CAPTURE_FAILURE and is_last_rank:
        failure = RuntimeError("injected failure")
        stack.enter_context(patch.object(CapturedStep, "__init__", side_effect=failure))


@contextmanager
def observe_execution_paths():
    """Yield a set that collects each `ExecutionPath` that training uses on this rank."""
    paths = set()
    original_step = TrainModule.step
    original_forward = Backbone.forward
    original_forward_block = cpu_kernels.forward_block

    def observe_step(train_module, batch):
        is_captured = batch.shape in train_module.captured_steps
        paths.add(ExecutionPath.GRAPHS if is_captured else ExecutionPath.EAGER)
        if batch.micro_batch_count > 1:
            paths.add(ExecutionPath.MICRO_BATCHES)
        if train_module.execution_plan.uses_compilation:
            paths.add(ExecutionPath.COMPILED)
        return original_step(train_module, batch)

    def observe_forward(backbone, images):
        group_size = backbone.policy.group_size
        if backbone.training and group_size and len(images) > group_size:
            paths.add(ExecutionPath.GROUPS)
        return original_forward(backbone, images)

    def observe_forward_block(block, tokens):
        # The probes at start-up also call the kernels, but with at most 2 images.
        if tokens.requires_grad and len(tokens) > 2:
            paths.add(ExecutionPath.CPU_KERNELS)
        return original_forward_block(block, tokens)

    with (
        patch.object(TrainModule, "step", observe_step),
        patch.object(Backbone, "forward", observe_forward),
        patch.object(cpu_kernels, "forward_block", observe_forward_block),
    ):
        yield paths


def train_job(job):
    """Train `job`, and return its runtime. Each rank writes its log and paths beside the run."""
    config = load_config(SMOKE_CONFIG_PATH, job.override_arguments)
    AcceleratorState._reset_state(reset_partial_state=True)
    with patch.dict(os.environ):  # Accelerate stores its strategy in the environment
        runtime = initialize_runtime(config.train)
    assert runtime.sharding.strategy_name == job.case.strategy
    assert runtime.device.type == job.case.layout.device
    assert collectives.get_world_size() == job.case.layout.world_size
    if job.case.layout.launcher != "pytest":
        gc.freeze()  # DeepSpeed collects garbage many times as it starts
    if job.source_directory and collectives.is_main_rank():
        copy_as_interrupted_run(job.source_directory, config.out)
    file_prefix = f"{config.out}.{collectives.get_rank()}"
    with ExitStack() as stack:
        apply_case_patches(job.case, stack)
        paths = stack.enter_context(observe_execution_paths())
        log_file = stack.enter_context(Path(f"{file_prefix}.log").open("w"))
        with redirect_stdout(log_file), redirect_stderr(log_file):
            run_training(config, runtime)
    Path(f"{file_prefix}.paths").write_text(" ".join(path.name for path in paths))
    return runtime


def read_logs(run_directory):
    """Return what all ranks of a run printed."""
    log_paths = sorted(run_directory.parent.glob(f"{run_directory.name}.*.log"))
    return "".join(path.read_text() for path in log_paths)


def read_execution_paths(run_directory):
    """Return the union of the execution paths that the ranks of a run used."""
    paths = ExecutionPath.NONE
    for file_path in run_directory.parent.glob(f"{run_directory.name}.*.paths"):
        for name in file_path.read_text().split():
            paths |= ExecutionPath[name]
    return paths


def main(jobs_path):
    gc.freeze()  # as the CLI does
    has_used_lora = False
    slow_module_names = {"peft", "transformers"} - PRELOADED_MODULE_NAMES
    for job in pickle.loads(Path(jobs_path).read_bytes()):
        runtime = train_job(job)
        has_used_lora |= "snapshot.lora_rank" in job.case.workload.settings
        # Both take seconds to import, and Accelerate and DeepSpeed have code that imports them.
        assert has_used_lora or not slow_module_names & sys.modules.keys()
    runtime.accelerator.wait_for_everyone()
    runtime.accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
