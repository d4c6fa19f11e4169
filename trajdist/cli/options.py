"""Declarations of the arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trajdist.api.arguments import (
    FOLD_COUNT_BOUNDS,
    FRACTION_BOUNDS,
    DateOrder,
    DecimalSeparator,
    LabelScope,
    TaskName,
    WeightsName,
)


def create_column_option(help_text: str) -> Any:
    """Return the declaration of an option whose value is a column's name."""
    return Option(metavar="COL", help=help_text)


def split_config_arguments(settings: list[str] | None) -> tuple[Path | None, list[str]]:
    """Split `[CONFIG.yaml] [KEY=VALUE]...` into the config file, if any, and the overrides."""
    if settings and ("=" not in settings[0] or Path(settings[0]).is_file()):
        return Path(settings[0]), list(settings[1:])
    return None, list(settings or ())


ImageDirectoryOption = Annotated[
    Path | None,
    Option(metavar="DIR", help="Directory of the images. Defaults to the manifest's directory."),
]
SheetOption = Annotated[
    str | None,
    Option(
        metavar="NAME", help="Worksheet to read. Defaults to the one with the required columns."
    ),
]
EncodingOption = Annotated[
    str | None, Option(metavar="NAME", help="Text encoding of a CSV file. Defaults to UTF-8.")
]
TaskOption = Annotated[
    TaskName | None,
    Option(help="Type of the labels. By default, binary, multiclass or multilabel is inferred."),
]
PositiveClassOption = Annotated[
    str | None,
    Option(
        metavar="CLASS",
        help="Class whose probability is predicted. Required unless the class names determine it.",
    ),
]
LabelNameOption = Annotated[
    str | None,
    Option(metavar="NAME", help="Name of what is predicted. Defaults to the label column's name."),
]
GradesOption = Annotated[
    str | None,
    Option(metavar="LOW,...,HIGH", help="Grades of an ordinal task, in ascending order."),
]
LabelScopeOption = Annotated[
    LabelScope | None,
    Option(
        help="Whether a label describes the outcome of its series, or one visit. Defaults to "
        "outcome if no label changes within a series."
    ),
]
SplitFractionOption = Annotated[
    float | None,
    Option(
        min=FRACTION_BOUNDS.minimum,
        max=FRACTION_BOUNDS.maximum,
        help="Fraction of the patients in this split. Defaults to 0.15. --test 1 makes a cohort "
        "that is all test.",
    ),
]
DateOrderOption = Annotated[
    DateOrder | None,
    Option(help="Order of day, month and year in ambiguous dates such as 01/02/2020."),
]
DecimalSeparatorOption = Annotated[
    DecimalSeparator | None, Option(help="Decimal separator, for ambiguous numbers such as 1,234.")
]
PatientNamespaceOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Issuer of the patient identifiers, such as a hospital. Equal identifiers in "
        "different namespaces are different patients.",
    ),
]
DETECT_COPIES_OPTION = Option(
    help="Treat re-encoded copies of an image as one image, within and across cohorts. "
    "This is the default."
)
FOLD_COUNT_OPTION = Option(
    min=FOLD_COUNT_BOUNDS.minimum,
    max=FOLD_COUNT_BOUNDS.maximum,
    help="Number of cross-validation folds of the train and val splits, for data.fold. "
    "Defaults to 5.",
)
SEED_OPTION = Option(help="Random seed of the splits and folds. Defaults to 0.")

ConfigArguments = Annotated[
    list[str] | None,
    Argument(
        metavar="[CONFIG.yaml] [KEY=VALUE]...",
        help="Config file, and overrides of its keys, such as train.lr=1e-4.",
    ),
]
TestOption = Annotated[
    bool,
    Option(
        "--test",
        help="Run a few steps on one device to estimate time and memory, and save nothing.",
    ),
]
WeightsOption = Annotated[
    WeightsName | None,
    Option(help="Weights to use. Defaults to best if the run was validated, and otherwise last."),
]
PluginsOption = Annotated[
    list[str] | None,
    Option(
        "--plugin",
        metavar="MODULE_OR_FILE",
        help="Module or .py file to import, which registers the run's custom components. "
        "Repeatable.",
    ),
]
OverwriteOption = Annotated[
    bool,
    Option("--overwrite", help="Replace files that this command did not write, except inputs."),
]
