"""Train each case on first use, with one launch for all selected cases of its layout."""

import pickle
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from subprocess import TimeoutExpired

import torch

from tests.support import (
    CPU_ONLY_ENVIRONMENT,
    REPOSITORY_ROOT,
    build_torchrun_command,
    start_cuda_ranks,
    start_forked_process,
    start_process,
    to_override_arguments,
    wait_for_process,
)
from tests.training.case_runner import train_job
from tests.training.case_types import IN_PROCESS, ExecutionPath, Job
from tests.training.settings import COMMON_SETTINGS, OPTIMIZER_SETTINGS, STEPS

GPU_LAUNCH_TIMEOUT_SECONDS = 400


class CaseLauncher:
    """The runs of the selected cases, and of the cases that those resume from.

    Args:
        selected_cases: The cases of the tests that pytest will run.
        cohort_settings: The overrides that select each `Workload.cohort`.
        output_directory: The parent of all run directories.
    """

    def __init__(self, selected_cases, cohort_settings, output_directory):
        self.cohort_settings = cohort_settings
        self.output_directory = output_directory
        self.kernel_cache_directory = output_directory / "kernels"
        source_cases = [case.resumes_from for case in selected_cases if case.resumes_from]
        self._source_names = {case.name for case in source_cases}
        # Sources come first, because a launch trains its cases in order.
        self._cases = {case.name: case for case in [*source_cases, *selected_cases]}
        self._launches = {}  # a failed launch is kept too, or every test would repeat it
        self._executor = ThreadPoolExecutor()

    def get_run_directory(self, case):
        """Return the directory of the finished run of `case`, training it if necessary."""
        run_directory = self.output_directory / case.name
        if case.layout == IN_PROCESS:
            if not run_directory.exists():
                train_job(self._build_job(case))
            return run_directory
        layouts = [case.layout]
        if case.layout.device == "cuda":  # a GPU machine has the cores to run its layouts at once
            layouts = {other.layout for other in self._cases.values()}
            layouts = [layout for layout in layouts if layout.device == "cuda"]
        for layout in layouts:
            if layout not in self._launches:
                self._launches[layout] = self._start_launch(layout)
        self._launches[case.layout].result()
        return run_directory

    def close(self):
        self._executor.shutdown()

    def _build_job(self, case):
        """Resolve the settings of `case`, and train its source if that is on another layout."""
        workload = case.workload
        settings = (
            COMMON_SETTINGS
            | OPTIMIZER_SETTINGS[workload.optimizer]
            | self.cohort_settings[workload.cohort]
        )
        settings |= workload.settings | case.settings
        settings |= {"train.strategy": case.strategy, "out": self.output_directory / case.name}
        if case.layout != IN_PROCESS and case.name not in self._source_names:
            settings["checkpoint.every"] = STEPS  # gathering the state is slow under ZeRO
        source = case.resumes_from
        if source and (source.layout != case.layout or source.layout == IN_PROCESS):
            self.get_run_directory(source)
        source_directory = self.output_directory / source.name if source else None
        return Job(case, to_override_arguments(settings), source_directory)

    def _start_launch(self, layout):
        """Start the cases of `layout`, and return a future that completes when they have ended."""
        job_groups = defaultdict(list)
        for case in self._cases.values():
            if case.layout == layout:
                job_groups[select_launch_group(case)].append(self._build_job(case))
        processes = []
        for group_name, jobs in job_groups.items():
            jobs_path = self.output_directory / f"{layout.name}-{group_name}.pickle"
            jobs_path.write_bytes(pickle.dumps(jobs))
            processes += self._start_processes(layout, jobs_path)
        wait_function = wait_for_gpu_process if layout.device == "cuda" else wait_for_process
        return self._executor.submit(wait_for_all, wait_function, processes)

    def _start_processes(self, layout, jobs_path):
        arguments = ["-m", "tests.training.case_runner", jobs_path]
        if layout.device == "cuda":
            return start_cuda_ranks(layout.world_size, *arguments, cwd=REPOSITORY_ROOT)
        is_distributed = layout.launcher == "torchrun"
        command = build_torchrun_command(layout.world_size) if is_distributed else [sys.executable]
        if layout.world_size > 2:  # the launch on two ranks covers new interpreters
            return [start_forked_process(*command, *arguments, cwd=REPOSITORY_ROOT)]
        cache_variable = {"TORCHINDUCTOR_CACHE_DIR": str(self.kernel_cache_directory)}
        environment = CPU_ONLY_ENVIRONMENT | cache_variable
        return [start_process(*command, *arguments, env=environment, cwd=REPOSITORY_ROOT)]


def select_launch_group(case):
    """Name the launch that trains `case`. A CPU layout has one, and a GPU layout several."""
    if case.layout.device == "cpu":
        return "all"
    if ExecutionPath.COMPILED in case.path:
        return "compiled"
    if ExecutionPath.GRAPHS in case.path or case.forbidden_path:
        return "graphs"
    return "shared" if case.layout.world_size > torch.cuda.device_count() else case.strategy


def wait_for_all(wait_function, processes):
    """Wait in one thread per process, because a full output pipe would block its process."""
    with ThreadPoolExecutor(len(processes)) as executor:
        list(executor.map(wait_function, processes))


def wait_for_gpu_process(process):
    """Report a failure without raising it, so that only the tests of its missing runs fail."""
    try:
        wait_for_process(process, timeout_seconds=GPU_LAUNCH_TIMEOUT_SECONDS)
    except (AssertionError, TimeoutExpired) as error:
        warnings.warn(f"{process.args[-1]} failed: {str(error)[-3000:]}", stacklevel=1)
