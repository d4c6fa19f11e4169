"""Running a command as a Slurm job: `submit`."""

import inspect
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import trajdist
from trajdist.api.arguments import (
    Overrides,
    PathArgument,
    add_override,
    normalize_overrides,
    to_location,
    to_path,
    to_strings,
    validate_api_call,
    validate_arguments,
)
from trajdist.api.evaluation import parse_evaluation_arguments
from trajdist.api.process_state import preserve_process_state
from trajdist.api.training import add_pretraining_override, resolve_config, resolve_grid
from trajdist.cluster.job import Job
from trajdist.cluster.profile import SlurmProfile, load_profile
from trajdist.cluster.submit import (
    Submission,
    check_can_submit,
    prepare_study_jobs,
    prepare_sweep_jobs,
    prepare_training_job,
    submit_jobs,
)
from trajdist.errors import TrajdistError, find_closest_match
from trajdist.registry import import_plugins
from trajdist.utils.files import is_url

ARRAY_COMMANDS = ("study", "sweep")
CONFIG_COMMANDS = ("train", "pretrain", *ARRAY_COMMANDS)
MULTI_RANK_COMMANDS = ("train", "pretrain", "evaluate", "compare")
CPU_COMMANDS = ("pack", "index", "inspect", "export")
SUBMITTABLE_COMMANDS = (*CONFIG_COMMANDS, "evaluate", "compare", "predict", *CPU_COMMANDS)
POSITIONAL_PARAMETERS = ("manifest", "directory", "cohort", "run", "runs", "inputs")
INPUT_PATH_PARAMETERS = (*POSITIONAL_PARAMETERS, "labels", "data")
LOG_DIRECTORY_NAME = "slurm-logs"


@validate_api_call
def submit(
    command: str,
    *arguments: Any,
    profile: PathArgument | None = None,
    slurm: Overrides = None,
    dry_run: bool = False,
    **options: Any,
) -> Submission:
    """Check a command's inputs, and then queue it as a Slurm job that requeues itself if stopped.

    For example, `submit("evaluate", "runs/a", split="val", profile="slurm/gpu.yaml")`.

    Args:
        command: The name of the function to run, such as "train".
        *arguments: That function's positional arguments.
        profile: A YAML file with the resources to request.
        slurm: Values that replace the profile's, as a dict or as `key=value` strings.
        dry_run: Whether to only build the sbatch script, without submitting or writing anything.
        **options: That function's keyword arguments. The job is another process, so it cannot
            receive DataFrames or `Callback` instances.

    Returns:
        The job's ID and log file or, with `dry_run`, its sbatch script.

    Raises:
        TrajdistError: If the command would fail at start-up, or Slurm rejects the job.
    """
    check_submittable(command)
    signature = inspect.signature(getattr(trajdist, command))
    try:
        bound_arguments = signature.bind(*arguments, **options)
    except TypeError as error:
        raise TrajdistError(f"cannot submit {command}: {error}") from None
    validate_arguments(bound_arguments)
    bound_arguments.apply_defaults()
    if bound_arguments.arguments.get("callbacks"):
        raise TrajdistError(
            "a job cannot receive Callback instances. Register the class in a plugin, and name it "
            "in the config key `callbacks`."
        )
    return submit_command(
        command,
        bound_arguments.arguments,
        [] if command in CONFIG_COMMANDS else _format_cli_arguments(bound_arguments),
        load_profile(to_path(profile), normalize_overrides(slurm)),
        dry_run,
    )


def check_submittable(command: str) -> None:
    """Raise `TrajdistError` unless `command` can run as a job."""
    if command not in SUBMITTABLE_COMMANDS:
        suggestion = find_closest_match(command, SUBMITTABLE_COMMANDS)
        raise TrajdistError(f"cannot submit {command!r}; did you mean {suggestion}?")


def submit_command(
    command: str,
    parameters: Mapping[str, Any],
    cli_arguments: list[str],
    profile: SlurmProfile,
    dry_run: bool,
) -> Submission:
    """Check a parsed command on the login node, and queue it.

    Args:
        command: One of `SUBMITTABLE_COMMANDS`.
        parameters: The values of its function's parameters, by name.
        cli_arguments: The same values as command-line arguments, which the job runs. They are
            unused for `CONFIG_COMMANDS`, whose jobs read a saved copy of the resolved config.
        profile: The resources to request. They are reduced to one task for `--test` and for a
            command outside `MULTI_RANK_COMMANDS`, and to no GPU for `CPU_COMMANDS`.
        dry_run: Whether to only build the sbatch script.
    """
    from trajdist.cli.outcome import exit_status

    is_test = parameters.get("test") is True  # the `test` of `pack` and `index` is a fraction
    if is_test or command not in MULTI_RANK_COMMANDS:
        profile = profile.to_single_task(use_gpu=command not in CPU_COMMANDS)
    if command in ARRAY_COMMANDS:
        log_directory, command_lines = _prepare_array(command, parameters, profile, dry_run)
    elif command in CONFIG_COMMANDS:
        log_directory, command_lines = _prepare_training(command, parameters, profile, dry_run)
    else:
        _check_inputs(command, parameters)
        log_directory = _choose_log_directory(profile, Path.cwd(), dry_run)
        command_lines = [[command, *cli_arguments]]
    jobs = [
        Job(exit_status, command_line, Path.cwd(), profile.max_requeues, profile.allows_requeue)
        for command_line in command_lines
    ]
    return submit_jobs(jobs, profile, log_directory, dry_run)


def _prepare_training(
    command: str, parameters: Mapping[str, Any], profile: SlurmProfile, dry_run: bool
) -> tuple[Path, list[list[str]]]:
    """Run `prepare_training_job` for a `train` or `pretrain` command.

    `profile.stage`, if set, overrides `data.stage`.

    Returns:
        The log directory, and a list with the job's one command line.
    """
    overrides, is_test = parameters["overrides"], parameters["test"]
    if command == "pretrain":
        overrides = add_pretraining_override(overrides)
    if profile.stage:
        overrides = add_override(overrides, "data.stage", profile.stage)
    config = resolve_config(parameters["config"], overrides)
    log_directory = _choose_log_directory(profile, Path.cwd() if is_test else config.out, dry_run)
    with preserve_process_state():
        config_path = prepare_training_job(config, log_directory, dry_run)
    return log_directory, [["train", str(config_path), *(["--test"] if is_test else [])]]


def _prepare_array(
    command: str, parameters: Mapping[str, Any], profile: SlurmProfile, dry_run: bool
) -> tuple[Path, list[list[str]]]:
    """Check a `study` or a `sweep`. Return the log directory and each array task's command line."""
    if parameters["part"]:
        raise TrajdistError(
            f"cannot submit --part {parameters['part']}, because submit divides a {command} among "
            "the tasks of a job array. Set study.workers for their number."
        )
    if command == "sweep":
        grid = resolve_grid(parameters["config"], parameters["overrides"])
        config, prepare_jobs = grid.build_configs()[0], partial(prepare_sweep_jobs, grid)
    else:
        config = resolve_config(parameters["config"], parameters["overrides"])
        prepare_jobs = partial(prepare_study_jobs, config)
    log_directory = _choose_log_directory(profile, config.out, dry_run)
    with preserve_process_state():
        arguments_by_task = prepare_jobs(log_directory, dry_run)
    return log_directory, [[command, *arguments] for arguments in arguments_by_task]


def _choose_log_directory(profile: SlurmProfile, default_parent: Path, dry_run: bool) -> Path:
    """Return `profile.logs` or else `default_parent`/slurm-logs, after `check_can_submit`."""
    log_directory = profile.logs or default_parent / LOG_DIRECTORY_NAME
    check_can_submit(log_directory, dry_run)
    return log_directory


def _check_inputs(command: str, parameters: Mapping[str, Any]) -> None:
    """Check that local inputs exist, import the plugins, and run the preflight of `evaluate`.

    The preflight runs only if `command` is "evaluate".
    """
    for name in INPUT_PATH_PARAMETERS:
        for location in map(to_location, to_strings(parameters.get(name))):
            is_pattern = command == "pack" and any(map(location.count, "*?"))
            if not (is_url(location) or is_pattern or Path(location).exists()):
                raise TrajdistError(f"{name}: there is no {location}")
    import_plugins(to_strings(parameters.get("plugins")))
    if command == "evaluate":
        from trajdist.evaluation.setup import open_evaluation

        names = ("run", "split", "data", "training_data", "weights", "external", "baseline")
        open_evaluation(*parse_evaluation_arguments(*(parameters[name] for name in names)))


def _format_cli_arguments(bound_arguments: inspect.BoundArguments) -> list[str]:
    """Return the command-line arguments that are equivalent to a call of an API function."""
    options: list[str] = []
    positionals: list[str] = []
    for name, value in bound_arguments.arguments.items():
        if not isinstance(value, str | os.PathLike | int | float | list | tuple | None):
            raise TrajdistError(
                f"a job cannot receive a {type(value).__name__} as {name}. Write it to a file, "
                "and pass the file's path."
            )
        if value == bound_arguments.signature.parameters[name].default:
            continue
        option = "plugin" if name == "plugins" else name.replace("_", "-")
        if name == "contact_sheet" and value is False:
            options.append("--json")  # the CLI's way to inspect without drawing
        elif isinstance(value, bool):
            options.append(f"--{option}" if value else f"--no-{option}")
        elif isinstance(value, int | float):
            options.append(f"--{option}={value}")
        elif name in POSITIONAL_PARAMETERS:
            positionals += to_strings(value)
        else:
            options += [f"--{option}={item}" for item in to_strings(value)]
    return [*options, "--", *positionals]  # a path may start with a hyphen
