"""Job submission, and the login-node checks that find errors before a job waits in the queue."""

import hashlib
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError

from trajdist.cluster.job import Job
from trajdist.cluster.profile import SlurmProfile
from trajdist.config.loading import to_yaml
from trajdist.config.schema import Config
from trajdist.errors import TrajdistError
from trajdist.experiments.sweep.grid import Grid
from trajdist.utils.files import wait_for_lock, write_text
from trajdist.utils.logging import get_logger

if TYPE_CHECKING:
    from trajdist.experiments.runner import Experiment

logger = get_logger(__name__)

MAX_ARRAY_SIZE = 1000  # Slurm's usual MaxArraySize
# The variables that override an option, where they are not just SBATCH_ and the option's name.
MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")
OPTION_VARIABLES = {
    "time": ("SBATCH_TIMELIMIT",),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), MEMORY_VARIABLES),
    **dict.fromkeys(("requeue", "no-requeue"), ("SBATCH_REQUEUE", "SBATCH_NO_REQUEUE")),
}


@dataclass(frozen=True)
class Submission:
    """A submitted job or job array, or the preview of one.

    Attributes:
        command_lines: The arguments that each job passes to `trajdist`. An array has several.
        job_id: Slurm's ID of the job or the array, or None after a dry run.
        log_path: The log file of the first job's first rank, or None after a dry run.
        script: The sbatch script, after a dry run only.
    """

    command_lines: list[list[str]]
    job_id: str | None = None
    log_path: Path | None = None
    script: str | None = None


class _PreviewableSlurmExecutor(SlurmExecutor):
    """An executor that can render its sbatch script on a machine without Slurm."""

    @classmethod
    def affinity(cls) -> int:
        """Report that Slurm is available, because the constructor raises otherwise."""
        return 1

    def render_script(self) -> str:
        """Return the sbatch script that a submission would use."""
        return self._make_submission_file_text(self._submitit_command_str, uid="")


def submit_jobs(
    jobs: list[Job], profile: SlurmProfile, log_directory: Path, dry_run: bool
) -> Submission:
    """Submit one job, or several as an array. With `dry_run`, only render the sbatch script.

    Raises:
        TrajdistError: If sbatch rejects the job.
    """
    executor = _PreviewableSlurmExecutor(log_directory)
    executor.update_parameters(**profile.build_submitit_parameters())
    command_lines = [job.arguments for job in jobs]
    if dry_run:
        executor.parameters["map_count"] = len(jobs) if len(jobs) > 1 else None
        return Submission(command_lines, script=executor.render_script())
    try:
        with _hide_variables(_find_conflicting_variables(profile)):
            first_job, *_ = executor.submit_array(jobs)
    except FailedJobError as error:
        raise TrajdistError(f"Slurm rejected the job: {error}") from None
    job_id = first_job.job_id.partition("_")[0]
    log_path = first_job.paths.stdout
    array_text = f", an array of {len(jobs)}. The first" if len(jobs) > 1 else ". Its"
    logger.info(f"Submitted job {job_id}{array_text} log will be {log_path}")
    logger.info(f"Follow the log:  tail -F {shlex.quote(str(log_path))}")
    logger.info(f"Cancel the job:  scancel {job_id}")
    return Submission(command_lines, job_id, log_path)


def _find_conflicting_variables(profile: SlurmProfile) -> set[str]:
    """Return the environment variables that would change what `profile` requests."""
    names: set[str] = set()
    for option in [*profile.build_sbatch_options(), *profile.sbatch]:
        # sbatch prefers its environment variables to the script's #SBATCH lines.
        names.update(OPTION_VARIABLES.get(option, [f"SBATCH_{option.upper().replace('-', '_')}"]))
    if "SLURM_JOB_ID" in os.environ:
        # srun would inherit the enclosing job's resources. SLURM_CONF locates the cluster.
        names.update(name for name in os.environ if name.startswith("SLURM_"))
    return (names & os.environ.keys()) - {"SLURM_CONF"}


@contextmanager
def _hide_variables(names: Iterable[str]) -> Iterator[None]:
    """Remove the environment variables `names` for the duration of the block."""
    saved_values = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(saved_values)


def check_can_submit(log_directory: Path, dry_run: bool) -> None:
    """Raise `TrajdistError` if Slurm cannot log to `log_directory`, or sbatch is unavailable."""
    if re.search(r"[%\\\x00-\x1f]", str(log_directory)):
        raise TrajdistError(
            f"Slurm cannot write logs to {str(log_directory)!r}, because it interprets %, \\ and "
            "line breaks in paths. Choose another directory with slurm.logs=DIR."
        )
    if not dry_run and not shutil.which("sbatch"):
        raise TrajdistError("sbatch is not on PATH. Submit from a login node, or use --dry-run.")


def prepare_training_job(config: Config, log_directory: Path, dry_run: bool) -> Path:
    """Run the start-up checks of `train`, download its pretrained weights, and save its config.

    The config is saved in `log_directory`. With `dry_run`, nothing is downloaded or written.

    Returns:
        The path of the config file for the job to read.
    """
    # These modules import PyTorch, which takes seconds and which other commands do not need.
    from trajdist.artifacts.run_directory import RunDirectory
    from trajdist.tasks.class_weights import compute_class_weights
    from trajdist.training.initialization import build_initial_model
    from trajdist.training.setup import find_unlisted_plugins, open_checked_training_data

    training_data = open_checked_training_data(config)
    _check_plugins_listed(find_unlisted_plugins(config))
    if training_data.requirements.needs_labels:
        compute_class_weights(training_data.sources, config.train)
    if not RunDirectory(config.out).find_resume_checkpoint(config, training_data):
        build_initial_model(config, training_data, should_download=not dry_run)
    return _write_config_copy(to_yaml(config), log_directory, dry_run)


def prepare_study_jobs(config: Config, log_directory: Path, dry_run: bool) -> list[list[str]]:
    """Run the start-up checks of `study`, download its pretrained weights, and save its config.

    With `dry_run`, nothing is downloaded or written.

    Returns:
        The arguments of `trajdist study` for each job of the array. There is one job for each run,
        up to `study.workers` or, if that is unset, `MAX_ARRAY_SIZE`.
    """
    from trajdist.experiments.study import Study

    study = Study(config)
    part_specs = _prepare_experiment(study, dry_run)
    config_path = _write_config_copy(to_yaml(config), log_directory, dry_run)
    return [[str(config_path), "--part", part_spec] for part_spec in part_specs]


def prepare_sweep_jobs(grid: Grid, log_directory: Path, dry_run: bool) -> list[list[str]]:
    """Do for `sweep` what `prepare_study_jobs` does, and also write its index of trials.

    The tasks find the trials in that index, and therefore do not repeat the checks of every trial.
    """
    from trajdist.experiments.sweep.experiment import Sweep

    sweep = Sweep(grid)
    part_specs = _prepare_experiment(sweep, dry_run)
    if not dry_run:
        with wait_for_lock(sweep.directory.path):
            sweep.save_metadata()
    config_path = _write_config_copy(grid.format_base_settings(), log_directory, dry_run)
    arguments = [str(config_path), *grid.format_axis_arguments()]
    return [[*arguments, "--part", part_spec] for part_spec in part_specs]


def _prepare_experiment(experiment: "Experiment[Any]", dry_run: bool) -> list[str]:
    """Check a study or a sweep, and return the `--part` value of each job of its array."""
    experiment.validate_setup(download=not dry_run)
    _check_plugins_listed(experiment.find_unlisted_plugins())
    job_count = min(experiment.configs[0].study.workers or MAX_ARRAY_SIZE, len(experiment.runs))
    return [f"{index + 1}/{job_count}" for index in range(job_count)]


def _check_plugins_listed(unlisted_plugins: list[str]) -> None:
    """Raise if there are modules whose components are registered here, but not in a job."""
    if unlisted_plugins:
        raise TrajdistError(
            f"the job would lack the components that {', '.join(unlisted_plugins)} registered. "
            "Define them in a module or a .py file, and list it in the config's `plugins`."
        )


def _write_config_copy(text: str, log_directory: Path, dry_run: bool) -> Path:
    """Save a config's `text` as `config-HASH.yaml` in `log_directory`, and return that path.

    The job reads this copy, so later edits do not affect it. With `dry_run`, nothing is written.
    """
    config_path = log_directory / f"config-{hashlib.sha256(text.encode()).hexdigest()[:12]}.yaml"
    if not dry_run:
        write_text(config_path, text)
    return config_path
