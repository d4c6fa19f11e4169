"""Kill training with SIGKILL at seeded random times, resume it, and compare the results.

    python benchmarks/fault_drill.py

A layout is a parallelism strategy and a world size. One run per layout is killed several times,
and must end bitwise identical to an uninterrupted reference run on that layout. Further runs change
layout after every kill, and must end within the equivalence tests' tolerance of a reference run.
Those runs are short, because training amplifies rounding errors: after 36 steps, even uninterrupted
runs on two layouts exceed that tolerance. Every step writes a checkpoint, so that many kills
interrupt a checkpoint write.
"""

import argparse
import json
import logging
import os
import random
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from trajdist.cohort.reader import Cohort
from trajdist.config.loading import load_config
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.progression import sample_visit_counts, write_synthetic_cohort
from trajdist.training.initialization import build_seeded_model
from trajdist.training.model_spec import build_model_spec
from trajdist.training.setup import resolve_training_data

SMOKE_CONFIG_PATH = Path(__file__).parents[1] / "configs/smoke.yaml"
LAYOUTS = ["single", "ddp:2", "zero1:2", "zero2:3", "zero3:2"]
STEPS_PER_KILL = 3
LAYOUT_CHANGES_PER_RUN = 2
TOLERANCE = 1e-3  # relative to the norm of the total weight update, as in the equivalence tests
TIMEOUT_SECONDS = 300
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


@dataclass
class FaultInjector:
    """A launcher of training jobs that can kill them at random times.

    Attributes:
        cohort: The cohort to train on.
        total_steps: The value of `train.steps` for the next job.
        rng: The generator that selects when to kill, and which processes.
        kill_count: The number of kills so far.
        checkpoint_kill_count: The number of kills that interrupted a checkpoint write.
    """

    cohort: Cohort
    total_steps: int
    rng: random.Random
    kill_count: int = 0
    checkpoint_kill_count: int = 0

    def build_overrides(self, run_directory: Path) -> list[str]:
        """Return the config overrides of a run in `run_directory`."""
        return [
            f"data.path={self.cohort.location}",
            f"out={run_directory}",
            f"train.steps={self.total_steps}",
            "data.image_size=32",
            "train.micro_batch=12",
            "checkpoint.every=1",
            "validation.every=4",
        ]

    def start_job(self, layout: str, run_directory: Path) -> psutil.Popen:
        """Start or resume a run on `layout`, and append its output to the run's log file."""
        overrides = self.build_overrides(run_directory)
        command = ["-m", "trajdist", "train", str(SMOKE_CONFIG_PATH), *overrides]
        if layout != "single":
            strategy, world_size = layout.split(":")
            with socket.create_server(("127.0.0.1", 0)) as server:
                free_port = server.getsockname()[1]
            address = ["--master_addr=127.0.0.1", f"--master_port={free_port}"]
            launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={world_size}", *address]
            command = [*launcher, *command, f"train.strategy={strategy}"]
        with get_log_path(run_directory).open("a") as log:
            environment = os.environ | ENVIRONMENT
            return psutil.Popen([sys.executable, *command], env=environment, stdout=log, stderr=log)

    def run_to_completion(self, layout: str, run_directory: Path) -> bool:
        """Run a job without killing it, and return whether it succeeded."""
        return self.start_job(layout, run_directory).wait(TIMEOUT_SECONDS) == 0

    def start_and_kill_job(self, layout: str, run_directory: Path) -> None:
        """Start a job, then kill all of its processes, only the launcher, or only one rank.

        Raises:
            RuntimeError: If the job exits before it is killed.
        """
        job = self.start_job(layout, run_directory)
        phase = self.rng.choices(["startup", "step", "checkpoint"], weights=[2, 3, 3])[0]
        self._wait_for_phase(job, phase, run_directory)
        if job.poll() is not None:
            log_text = get_log_path(run_directory).read_text()
            raise RuntimeError(f"the {layout} job exited before it was killed:\n{log_text}")

        rank_processes = job.children()
        random_rank = self.rng.choice(rank_processes or [job])
        for process in self.rng.choice([[job, *rank_processes], [job], [random_rank]]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in [job, *rank_processes]:
            wait_until(process, lambda: False)
        job.wait()
        self.kill_count += 1
        if phase != "startup" and any(run_directory.glob("checkpoints/.step-*")):
            self.checkpoint_kill_count += 1

    def _wait_for_phase(self, job: psutil.Process, phase: str, run_directory: Path) -> None:
        """Wait until a random time within `phase` of a job that has just started."""
        resumed_step = get_latest_checkpoint_step(run_directory)
        if phase == "startup":
            # This phase spans acquiring the lock, loading a checkpoint and the first step.
            wait_until(job, lambda: is_holding_lock(job))
            kill_time = time.monotonic() + self.rng.uniform(0, 1)

            def is_kill_due() -> bool:
                is_late = time.monotonic() > kill_time
                return is_late or get_latest_checkpoint_step(run_directory) > resumed_step

            wait_until(job, is_kill_due)
            return
        target_step = min(resumed_step + self.rng.randint(1, STEPS_PER_KILL - 1), self.total_steps)
        wait_until(job, lambda: get_latest_checkpoint_step(run_directory) >= target_step)
        if phase == "checkpoint":
            wait_until(job, lambda: any(run_directory.glob("checkpoints/.step-*.partial")))
        time.sleep(self.rng.uniform(0, 0.15 if phase == "step" else 0.02))


def wait_until(process: psutil.Process, condition: Callable[[], bool]) -> None:
    """Wait until `condition` is true or `process` has exited.

    Raises:
        TimeoutError: After `TIMEOUT_SECONDS`. `process` is killed first.
    """
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE and not condition():
            if time.monotonic() > deadline:
                process.kill()
                raise TimeoutError(f"process {process.pid} timed out after {TIMEOUT_SECONDS} s")
            time.sleep(0.003)


def is_holding_lock(job: psutil.Process) -> bool:
    """Return whether `job` or one of its children has a run's lock file open."""
    time.sleep(0.05)  # Listing open files is expensive, so limit the polling rate.
    with suppress(psutil.Error, OSError):
        files = [file for process in [job, *job.children()] for file in process.open_files()]
        return any(file.path.endswith("/.lock") for file in files)
    return False


def get_log_path(run_directory: Path) -> Path:
    """Return the file that collects the stdout and stderr of all of a run's jobs."""
    return run_directory.with_suffix(".log")


def get_latest_checkpoint_step(run_directory: Path) -> int:
    """Return the step of the latest complete checkpoint, or 0 if there is none."""
    checkpoint_paths = run_directory.glob("checkpoints/step-*")
    return max((int(path.name.removeprefix("step-")) for path in checkpoint_paths), default=0)


def flatten_weights(weights: dict[str, torch.Tensor]) -> torch.Tensor:
    """Concatenate `weights` into one float64 vector, in order of name."""
    return torch.cat([weights[name].double().flatten() for name in sorted(weights)])


def build_initial_weights(cohort: Cohort, overrides: list[str]) -> torch.Tensor:
    """Return the flattened weights that a run with `overrides` starts from."""
    config = load_config(SMOKE_CONFIG_PATH, overrides)
    spec = build_model_spec(config, resolve_training_data(config, [cohort]))
    model = build_seeded_model(spec, config.seed, download_weights=False)
    return flatten_weights(model.state_dict())


def read_logged_steps(run_directory: Path) -> list[list[object]]:
    """Return the steps of the training and validation records in metrics.jsonl and TensorBoard."""
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    events = EventAccumulator(str(run_directory / "tensorboard")).Reload()
    return [
        [(record["step"], "loss" in record) for record in records],
        [event.step for event in events.Scalars("train/loss")],
        [event.step for event in events.Scalars("val_trajectory/log_loss")],
    ]


def compute_relative_error(
    run_directory: Path, reference_directory: Path, initial_weights: torch.Tensor
) -> float:
    """Return the distance between two runs' weights, relative to the reference's total update.

    The result is the larger of the errors of the last weights and of the best weights.
    """
    errors = []
    for file_name in ("model.safetensors", "best.safetensors"):
        actual = flatten_weights(load_file(run_directory / file_name))
        expected = flatten_weights(load_file(reference_directory / file_name))
        errors.append(float((actual - expected).norm() / (expected - initial_weights).norm()))
    return max(errors)


def plan_runs(layouts: list[str], kill_count: int) -> list[list[str]]:
    """Return the layouts of each run's jobs. Every job but a run's last is to be killed.

    The kills are divided evenly among one run per layout and the group of runs that change layout.
    """
    kills_by_group = Counter(index % (len(layouts) + 1) for index in range(kill_count))
    *kills_per_layout, change_count = kills_by_group.values()
    runs = [
        [layout] * (count + 1) for layout, count in zip(layouts, kills_per_layout, strict=False)
    ]
    layout_cycle = cycle(layouts[::-1])
    for start in range(0, change_count, LAYOUT_CHANGES_PER_RUN):
        job_count = min(LAYOUT_CHANGES_PER_RUN, change_count - start) + 1
        runs.append(list(islice(layout_cycle, job_count)))
    return runs


def parse_arguments() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="total number of kills")
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, help="single, or STRATEGY:RANKS")
    parser.add_argument("--seed", type=int, default=0, help="seed of the kill times and targets")
    return parser.parse_args()


def main() -> None:
    """Run the drill, and exit with 1 if any run failed to resume or diverged from its reference."""
    arguments = parse_arguments()
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # It warns about every restart.

    lost_count = diverged_count = 0
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        visit_counts = sample_visit_counts(40, seed=1)
        manifest_path = write_synthetic_cohort(directory, visit_counts, image_size=32, seed=1)
        cohort = pack_cohort(manifest_path, directory / "cohort", PackOptions(), image_size=32)
        injector = FaultInjector(cohort, total_steps=1, rng=random.Random(arguments.seed))
        initial_weights = build_initial_weights(cohort, injector.build_overrides(directory))

        for run_index, job_layouts in enumerate(plan_runs(arguments.layouts, arguments.kills)):
            *killed_layouts, final_layout = job_layouts
            changes_layout = set(killed_layouts) != {final_layout}
            run_name = " to ".join(job_layouts) if changes_layout else final_layout
            injector.total_steps = STEPS_PER_KILL * len(job_layouts)

            reference_layout = arguments.layouts[0] if changes_layout else final_layout
            reference_directory = directory / f"reference-{reference_layout}-{injector.total_steps}"
            if not reference_directory.exists():
                has_succeeded = injector.run_to_completion(reference_layout, reference_directory)
                if not has_succeeded:
                    sys.exit(get_log_path(reference_directory).read_text())

            run_directory = directory / f"interrupted-{run_index}"
            for layout in killed_layouts:
                injector.start_and_kill_job(layout, run_directory)
            if not injector.run_to_completion(final_layout, run_directory):
                lost_count += 1
                print(f"{run_name}: lost\n{get_log_path(run_directory).read_text()}", flush=True)
                continue

            error = compute_relative_error(run_directory, reference_directory, initial_weights)
            logs_match = read_logged_steps(run_directory) == read_logged_steps(reference_directory)
            diverged_count += error > (TOLERANCE if changes_layout else 0) or not logs_match
            print(
                f"{run_name}: killed {len(killed_layouts)} times; relative error {error:.1e}; "
                f"logged steps {'match' if logs_match else 'differ'}",
                flush=True,
            )
    print(
        f"{injector.kill_count} kills, {injector.checkpoint_kill_count} during a checkpoint write: "
        f"{lost_count} lost, {diverged_count} diverged"
    )
    sys.exit(lost_count + diverged_count > 0)


if __name__ == "__main__":
    main()
