"""The types of the API's arguments, and their validation and conversion.

The CLI declares its options with the same choices and ranges, so this module must import quickly.
"""

import inspect
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from numbers import Integral
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, overload

from trajdist.errors import TrajdistError


@dataclass(frozen=True)
class Bounds:
    """The inclusive range of a numeric argument."""

    minimum: int
    maximum: int


IMAGE_SIZE_BOUNDS = Bounds(16, 4096)
FOLD_COUNT_BOUNDS = Bounds(2, 100)
FRACTION_BOUNDS = Bounds(0, 1)

ImageSize = Annotated[int, IMAGE_SIZE_BOUNDS]
FoldCount = Annotated[int, FOLD_COUNT_BOUNDS]
SplitFraction = Annotated[float, FRACTION_BOUNDS]
PathArgument = str | os.PathLike[str]
RepeatableString = str | Sequence[str] | None
RepeatablePath = PathArgument | Sequence[PathArgument] | None
Overrides = Mapping[str, Any] | str | Sequence[str] | None

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalSeparator = Literal[".", ","]
DepthMapping = Literal["value_range", "bit_depth"]
LabelScope = Literal["outcome", "visit"]
PopulationName = Literal["all", "first", "trajectory"]
ScoredSplitName = Literal["train", "val", "test", "all"]
Side = Literal["left", "right"]
TaskName = Literal["binary", "multiclass", "multilabel", "ordinal", "regression", "survival"]
VolumeAxis = Literal["axial", "coronal", "sagittal"]
WeightsName = Literal["best", "last"]

TYPE_DESCRIPTIONS = {
    NoneType: "None",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Mapping: "a dict",
}


def validate_api_call[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Wrap `function` so that an invalid argument or an `OSError` raises `TrajdistError`."""
    signature = inspect.signature(function)

    @wraps(function)
    def call_function(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        bound_arguments = signature.bind(*args, **kwargs)
        validate_arguments(bound_arguments)
        try:
            return function(*bound_arguments.args, **bound_arguments.kwargs)
        except BrokenPipeError:  # the reader of stdout has exited, which is not a failure to report
            raise
        except OSError as error:
            raise TrajdistError(str(error)) from error

    return call_function


def validate_arguments(bound_arguments: inspect.BoundArguments) -> None:
    """Check each argument against its parameter's annotation, and convert NumPy integers in place.

    A quoted annotation is skipped, because evaluating it would import PyTorch.

    Raises:
        TrajdistError: If an argument has the wrong type, is out of range or is not a valid choice.
    """
    for name, value in bound_arguments.arguments.items():
        annotation = bound_arguments.signature.parameters[name].annotation
        if annotation is Any or isinstance(annotation, str):
            continue
        if isinstance(value, Integral) and not isinstance(value, bool):
            value = bound_arguments.arguments[name] = int(value)
        if not _matches_annotation(value, annotation):
            expected = _describe_annotation(annotation)
            raise TrajdistError(f"{name} must be {expected}, but got {reprlib.repr(value)}")


def _matches_annotation(value: object, annotation: Any) -> bool:
    """Return whether `value` has the type, and is within any `Bounds`, of `annotation`.

    An int matches `float`, and a bool matches neither `int` nor `float`.
    """
    origin, type_arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return any(_matches_annotation(value, member) for member in type_arguments)
    if origin is Literal:
        return isinstance(value, str) and value in type_arguments
    if origin is Annotated:
        number_type, bounds = type_arguments
        return _matches_annotation(value, number_type) and bounds.minimum <= value <= bounds.maximum
    if origin is Sequence:
        return isinstance(value, Sequence) and all(
            _matches_annotation(item, type_arguments[0]) for item in value
        )
    if annotation in (int, float):
        return isinstance(value, (int, annotation)) and not isinstance(value, bool)
    return isinstance(value, origin or annotation)


def _describe_annotation(annotation: Any) -> str:
    """Return the values that `annotation` allows, such as "an integer from 2 to 100"."""
    origin, type_arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return " or ".join(map(_describe_annotation, type_arguments))
    if origin is Literal:
        return " or ".join(map(repr, type_arguments))
    if origin is Annotated:
        number_type, bounds = type_arguments
        return f"{_describe_annotation(number_type)} from {bounds.minimum} to {bounds.maximum}"
    if origin is Sequence:
        return f"a list (each item {_describe_annotation(type_arguments[0])})"
    return TYPE_DESCRIPTIONS.get(origin or annotation) or f"a {annotation.__name__}"


def to_location(path: PathArgument) -> str:
    """Return a path or URL as a string, with `~` expanded as a shell would."""
    # Path would collapse the two slashes of a URL.
    return os.path.expanduser(os.fspath(path))  # noqa: PTH111


@overload
def to_path(path: PathArgument) -> Path: ...
@overload
def to_path(path: None) -> None: ...
def to_path(path: PathArgument | None) -> Path | None:
    """Return a local path as a `Path`, with `~` expanded. None stays None."""
    return None if path is None else Path(to_location(path))


def to_strings(values: RepeatablePath) -> list[str]:
    """Return the values of a repeatable option, given None, one value or a list of values."""
    if values is None:
        return []
    if isinstance(values, str | os.PathLike):
        return [os.fspath(values)]
    return [os.fspath(value) for value in values]


def to_run_paths(runs: RepeatablePath) -> list[Path]:
    """Return the paths of one run or of several. Raise `TrajdistError` if there is none."""
    if not (run_paths := [to_path(path) for path in to_strings(runs)]):
        raise TrajdistError("the list of runs is empty. Give at least one run.")
    return run_paths


def normalize_overrides(overrides: Overrides) -> dict[str, Any] | list[str]:
    """Return `overrides` as a dict, or as a list of `key=value` strings."""
    return dict(overrides) if isinstance(overrides, Mapping) else to_strings(overrides)


def add_override(overrides: Overrides, key: str, value: str) -> dict[str, Any] | list[str]:
    """Return a copy of `overrides` that also sets `key` to `value`."""
    normalized = normalize_overrides(overrides)
    if isinstance(normalized, dict):
        return normalized | {key: value}
    return [*normalized, f"{key}={value}"]
