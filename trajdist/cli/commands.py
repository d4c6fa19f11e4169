"""The Typer application. Each command calls the API function of its name, and prints the result."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option, Typer

import trajdist
from trajdist.api.process_state import enable_import_freezing
from trajdist.cli import cohorts, evaluation, inference
from trajdist.cli.options import (
    ConfigArguments,
    TestOption,
    split_config_arguments,
)
from trajdist.cli.repeated_options import reject_repeated_options
from trajdist.cli.submit import SUBMIT_CONTEXT_SETTINGS, submit

PartOption = Annotated[
    str | None,
    Option(metavar="I/N", help="Train only part I of N of the runs, as a job array's task."),
]

app = Typer(
    help="Train on patients' image histories, on any number of GPUs; predict from one image.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_requested: bool) -> None:
    """Print the version and exit, if `is_requested`."""
    if is_requested:
        print(f"trajdist {trajdist.__version__}")
        raise Exit


@app.callback()
def prepare_command(
    context: Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Declare the global options, and tune the garbage collector for a one-command process."""
    context.with_resource(enable_import_freezing())


@app.command()
def init(
    directory: Annotated[Path, Argument(metavar="DIR", help="Project directory.")] = Path(),
) -> None:
    """Write the example configs/ and slurm/. Existing files are kept."""
    result = trajdist.init(directory)
    for path in result.modified:
        print(f"Kept {path}, which differs from the template.")
    destinations = f"{directory / 'configs'} and {directory / 'slurm'}"
    print(f"Files written to {destinations}: {len(result.written)}")


@app.command()
def demo(
    out: Annotated[
        Path, Option(metavar="DIR", help="Directory for the images, the cohort and the run.")
    ] = Path("trajdist-demo"),
) -> None:
    """Generate, pack, train on and evaluate a synthetic cohort."""
    trajdist.demo(out)


app.command()(cohorts.pack)
app.command()(cohorts.index)
app.command()(cohorts.inspect)


@app.command()
def train(settings: ConfigArguments = None, test: TestOption = False) -> None:
    """Train a model. Run the same command again to resume."""
    config, overrides = split_config_arguments(settings)
    trajdist.train(config, overrides, test=test)


@app.command()
def pretrain(settings: ConfigArguments = None, test: TestOption = False) -> None:
    """Pretrain the ViT without labels, for init.snapshot."""
    config, overrides = split_config_arguments(settings)
    trajdist.pretrain(config, overrides, test=test)


app.command()(evaluation.evaluate)
app.command()(evaluation.compare)
app.command()(inference.predict)
app.command()(inference.export)


@app.command()
def study(settings: ConfigArguments = None, part: PartOption = None) -> None:
    """Measure whether history helps, by training arms × folds × seeds.

    Run the same command again to resume.
    """
    config, overrides = split_config_arguments(settings)
    trajdist.study(config, overrides, part=part)


@app.command()
def sweep(
    settings: Annotated[
        list[str] | None,
        Argument(
            metavar="[CONFIG.yaml] KEY=[VALUE,...]... [KEY=VALUE]...",
            help="Config file, the values to try for each swept key, such as "
            "'train.lr=[1e-4,3e-4]', and overrides that all trials share.",
        ),
    ] = None,
    part: PartOption = None,
) -> None:
    """Train a grid of settings, and select the best on validation.

    Run the same command again to resume, or with more values to extend the grid.
    """
    config, overrides = split_config_arguments(settings)
    trajdist.sweep(config, overrides, part=part)


app.command(context_settings=SUBMIT_CONTEXT_SETTINGS)(submit)
reject_repeated_options(app)
