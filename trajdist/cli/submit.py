"""The command `submit`, which parses another command and runs it as a Slurm job."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from trajdist.cli.options import split_config_arguments

SUBMIT_CONTEXT_SETTINGS = {"ignore_unknown_options": True}  # they belong to the submitted command
PROFILE_PREFIX = "slurm."


def submit(
    context: Context,
    command_line: Annotated[
        list[str],
        Argument(
            metavar="COMMAND [ARGUMENT]... [slurm.KEY=VALUE]...",
            help="Command to run, with its usual arguments, and overrides of the profile's keys.",
        ),
    ],
    profile: Annotated[
        Path | None, Option(metavar="FILE.yaml", help="Profile with the resources to request.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print the sbatch script.")] = False,
) -> None:
    """Run a command as a Slurm job that requeues itself."""
    from trajdist.api.submission import check_submittable, submit_command
    from trajdist.cluster.profile import load_profile

    command, arguments, profile_overrides = _split_command_line(command_line)
    slurm_profile = load_profile(profile, profile_overrides)
    check_submittable(command)
    parameters = _parse_command_arguments(context, command, arguments)
    submission = submit_command(command, parameters, arguments, slurm_profile, dry_run)
    if dry_run:
        job_count = len(submission.command_lines)
        subject = "Each task" if job_count == 1 else f"The first of {job_count} jobs"
        first_command = shlex.join(["trajdist", *submission.command_lines[0]])
        print(f"{submission.script}\n# {subject} runs: {first_command!r}")


def _split_command_line(command_line: list[str]) -> tuple[str, list[str], list[str]]:
    """Return the command's name, its arguments, and the profile overrides without their prefix."""
    arguments, profile_overrides = [], []
    for argument in command_line:
        if argument.startswith(PROFILE_PREFIX) and "=" in argument:
            profile_overrides.append(argument.removeprefix(PROFILE_PREFIX))
        else:
            arguments.append(argument)
    return (arguments[0] if arguments else ""), arguments[1:], profile_overrides


def _parse_command_arguments(
    context: Context, command_name: str, arguments: list[str]
) -> dict[str, Any]:
    """Return the parameters of the command's API function, by name.

    The command's own parser runs here, so that an invalid option fails before the job is queued.
    """
    root_context: Any = context.find_root()
    command = root_context.command.get_command(root_context, command_name)
    command_context = command.make_context(command_name, list(arguments), parent=root_context)
    parameters = dict(command_context.params)
    if "settings" in parameters:
        config, overrides = split_config_arguments(parameters.pop("settings"))
        parameters |= {"config": config, "overrides": overrides}
    return parameters
