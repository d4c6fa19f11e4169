"""The grid of a sweep: which overrides are axes, and the config of each point.

This module does not import PyTorch, so that an invalid grid is rejected immediately.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from trajdist.config.loading import CONFIG_READER, apply_overrides
from trajdist.config.reader import FlatSettings
from trajdist.config.schema import HARDWARE_KEYS, Config
from trajdist.config.yaml_parser import parse_yaml
from trajdist.errors import TrajdistError, raise_if_errors

MAX_TRIAL_COUNT = 256
# Trials that differ only in these keys are replicates, whose scores are averaged and not ranked.
REPLICATE_KEYS = ("data.fold", "seed")
# Scores are comparable only between trials that agree on these keys. The values say what changes.
INCOMPARABLE_KEYS = {
    "data.path": "validation patients",
    "data.min_visits": "validation patients",
    "data.first_visits": "validation images",
    "data.horizon": "validation labels",
    "snapshot.unit": "unit that is scored",
    "objective": "predictions that are scored",
    "task": "validation metrics",
    "validation.metric": "validation metric",
    "validation.population": "validation images",
}
SCORE_NEUTRAL_KEYS = HARDWARE_KEYS | {"validation.sensitivity"}


@dataclass(frozen=True)
class Grid:
    """The settings of a sweep.

    Attributes:
        base_settings: The settings that all trials share. They are not resolved, because some
            defaults depend on other keys, as `align.order` does on `align.method`.
        axes: The values of each swept key, as the user gave them.
    """

    base_settings: FlatSettings
    axes: dict[str, list[Any]]

    def build_config(self, point: FlatSettings) -> Config:
        """Return the config with the values of `point`. Its `out` is the sweep's directory."""
        return CONFIG_READER.validate_settings(apply_overrides(self.base_settings, point))

    def build_configs(self) -> list[Config]:
        """Return the config of every grid point. The last axis varies fastest.

        Raises:
            TrajdistError: If a point is invalid, or two values of an axis are equal.
        """
        configs, seen_points = [], set()
        for values in product(*self.axes.values()):
            config = self.build_config(dict(zip(self.axes, values, strict=True)))
            point = select_values(config.model_dump(mode="json"), self.axes)
            if (point_id := serialize_point(point)) in seen_points:
                raise TrajdistError(
                    f"the grid has the point {format_point(point)} twice. Remove a repeated value."
                )
            seen_points.add(point_id)
            configs.append(config)
        return configs

    def format_base_settings(self) -> str:
        """Return `base_settings` as the text of a config file."""
        return yaml.safe_dump(self.base_settings, sort_keys=False)

    def format_axis_arguments(self) -> list[str]:
        """Return the `key=[...]` arguments that `load_grid` parses to `axes`."""
        return [
            f"{key}={yaml.safe_dump(values, default_flow_style=True, width=math.inf).strip()}"
            for key, values in self.axes.items()
        ]


def load_grid(config_path: Path | None, overrides: Sequence[str] | Mapping[str, Any]) -> Grid:
    """Read a config file, and divide `overrides` into axes and fixed values.

    An override whose value is a list is an axis. If the key itself accepts a list, the override is
    an axis only if one of its items is a list or null.

    Raises:
        TrajdistError: If there is no axis, an axis is empty or has a key that cannot be swept, or
            the grid has more than `MAX_TRIAL_COUNT` points.
    """
    file_settings = CONFIG_READER.read_file(config_path) if config_path else {}
    if isinstance(overrides, Mapping):
        settings = CONFIG_READER.parse_mapping(overrides)
    else:
        parsed_arguments = CONFIG_READER.parse_arguments(overrides)
        settings = {key: _parse_path_list(key, value) for key, value in parsed_arguments.items()}
    axes = {key: value for key, value in settings.items() if _is_axis(key, value)}
    if not axes:
        raise TrajdistError(
            "a sweep needs an override with a list of values, such as 'train.lr=[1e-4,3e-4]'. For "
            "a key that accepts a list, give a list of lists: 'temporal.dilations=[[1,2],[1,2,4]]'."
        )
    raise_if_errors("invalid grid", _find_axis_errors(axes))
    fixed_settings = {key: value for key, value in settings.items() if key not in axes}
    return Grid(apply_overrides(file_settings, fixed_settings), axes)


def select_values(nested_settings: dict[str, Any], keys: Iterable[str]) -> FlatSettings:
    """Return the value of each dotted key in a dumped config. Absent option entries are omitted."""
    values = {}
    for key in keys:
        *parent_names, name = key.split(".")
        section: Any = nested_settings
        for parent_name in parent_names:
            section = section.get(parent_name) if isinstance(section, dict) else None
        if isinstance(section, dict) and name in section:
            values[key] = section[name]
    return values


def serialize_point(point: FlatSettings) -> str:
    """Return a string that is equal for two points exactly if their values are."""
    return json.dumps(point, sort_keys=True)


def format_value(value: Any) -> str:
    """Format a setting's value on one line, as it would be written in an override."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ": "))


def format_point(point: FlatSettings) -> str:
    """Format `point` as `key=value` pairs."""
    return " ".join(f"{key}={format_value(value)}" for key, value in point.items())


def _parse_path_list(key: str, value: Any) -> Any:
    """Parse `[a,b]` for a key whose arguments stay strings, and return other values unchanged."""
    is_text = key in CONFIG_READER.string_keys and isinstance(value, str)
    if not (is_text and value.startswith("[") and value.endswith("]")):
        return value
    try:
        parse_yaml(value)  # enforces the limits on size and depth
        items = yaml.load(value, yaml.BaseLoader)  # keeps a name such as 007 a string
    except yaml.YAMLError as error:
        raise TrajdistError(f"cannot read the value of {key}: {error}") from None
    return [None if item == "null" else item for item in items]


def _is_axis(key: str, value: Any) -> bool:
    """Return whether the override of `key` lists alternatives, instead of being one value."""
    if not isinstance(value, list):
        return False
    return not _accepts_list(key) or any(isinstance(item, list | None) for item in value)


def _accepts_list(key: str) -> bool:
    """Return whether the schema has `key`, with a type that includes a list."""
    if key not in CONFIG_READER.dotted_keys:
        return False
    annotation: Any = Config
    for name in key.split("."):
        annotation = annotation.model_fields[name].annotation
    return '"type": "array"' in json.dumps(TypeAdapter(annotation).json_schema())


def _find_axis_errors(axes: dict[str, list[Any]]) -> Iterator[str]:
    """Yield a message for each axis that cannot be swept, and for too large a grid."""
    for key, values in axes.items():
        if not values:
            yield f"{key}=[] has no values"
        elif key in INCOMPARABLE_KEYS:
            yield (
                f"{key} changes the {INCOMPARABLE_KEYS[key]}, so the trials' scores would not be "
                "comparable. Run a separate sweep for each value."
            )
        elif key in SCORE_NEUTRAL_KEYS:
            yield f"{key} does not affect the validation score. Give it one value."
    if (trial_count := math.prod(map(len, axes.values()))) > MAX_TRIAL_COUNT:
        yield (
            f"the grid has {trial_count} points, and the limit is {MAX_TRIAL_COUNT}. Remove "
            "values, or sweep fewer keys at a time."
        )
