"""Loading, serialization and comparison of run configs."""

from collections.abc import Collection, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from trajdist.config.reader import ConfigReader, FlatSettings
from trajdist.config.schema import HARDWARE_KEYS, Config

CONFIG_READER = ConfigReader(
    Config,
    string_keys=[
        "out",
        "data.path",
        "data.stage",
        "data.feature_cache",
        "init.snapshot",
        "init.temporal",
        "snapshot.weights",
        "temporal.weights",
    ],
    mapping_keys=["snapshot.options", "temporal.options", "align.options"],
)
TRAINING_LENGTH_KEYS = {"train.steps", "train.epochs"}


def load_config(
    config_path: str | PathLike[str] | None = None,
    overrides: Sequence[str] | Mapping[str, Any] = (),
) -> Config:
    """Build a config from the defaults, then a YAML file, then `overrides`.

    Args:
        config_path: The YAML file, or None to start from the defaults.
        overrides: `key=value` arguments with YAML values, or a mapping from dotted keys or section
            names to Python values. `snapshot.options.depth` sets one of the file's options, and
            `snapshot.options` replaces them all. `train.steps` or `train.epochs` replaces both.

    Raises:
        TrajdistError: If the file is unreadable, a key is unknown or a value is invalid.
    """
    file_settings = CONFIG_READER.read_file(Path(config_path)) if config_path else {}
    if isinstance(overrides, Mapping):
        override_settings = CONFIG_READER.parse_mapping(overrides)
    else:
        override_settings = CONFIG_READER.parse_arguments(overrides)
    return CONFIG_READER.validate_settings(apply_overrides(file_settings, override_settings))


def apply_overrides(settings: FlatSettings, overrides: FlatSettings) -> FlatSettings:
    """Return `settings` with `overrides` applied as `load_config` describes, without validation."""
    if TRAINING_LENGTH_KEYS & overrides.keys():
        settings = {key: settings[key] for key in settings if key not in TRAINING_LENGTH_KEYS}
    return CONFIG_READER.merge_settings(settings, overrides)


def to_yaml(config: Config) -> str:
    """Serialize every setting of `config`, including the defaults, as YAML."""
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)


def find_result_affecting_changes(
    old_config: Config, new_config: Config, ignored_keys: Collection[str] = TRAINING_LENGTH_KEYS
) -> list[str]:
    """Return a message for each setting whose change between two configs affects the result.

    `HARDWARE_KEYS`, `ignored_keys` and the paths in `data.extra` are not compared.
    """
    extra_cohort_paths = {"data": {"extra": {"__all__": {"path"}}}}
    old_settings, new_settings = (
        CONFIG_READER.flatten_settings(config.model_dump(mode="json", exclude=extra_cohort_paths))
        for config in (old_config, new_config)
    )
    return [
        f"{key} was {old_settings[key]} and is now {new_settings[key]}"
        for key in CONFIG_READER.dotted_keys
        if key not in HARDWARE_KEYS
        and key not in ignored_keys
        and old_settings[key] != new_settings[key]
    ]
