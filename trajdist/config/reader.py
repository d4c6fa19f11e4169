"""Reading settings from YAML files, arguments and mappings, with errors that name the key."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from trajdist.config.yaml_parser import MAX_DEPTH, MAX_DOCUMENT_LENGTH, parse_yaml
from trajdist.errors import MAX_LISTED_ERRORS, TrajdistError, find_closest_match, raise_if_errors

FlatSettings = dict[str, Any]  # by dotted key


class ConfigReader[Schema: BaseModel]:
    """A reader of settings for one pydantic schema, whose sections are one level deep.

    Args:
        schema: The model that the settings are validated against.
        string_keys: Keys whose arguments are not parsed as YAML, which would make `007` a number.
        mapping_keys: Keys of free-form mappings, whose entries a longer dotted key can set.
    """

    def __init__(
        self, schema: type[Schema], string_keys: Sequence[str], mapping_keys: Sequence[str] = ()
    ) -> None:
        self.schema = schema
        self.string_keys = string_keys
        self.mapping_keys = mapping_keys
        self.dotted_keys = tuple(_iterate_dotted_keys(schema))
        self.section_names = {key.partition(".")[0] for key in self.dotted_keys if "." in key}

    def read_file(self, config_path: Path) -> FlatSettings:
        """Read the settings in a YAML file, without validating them.

        Raises:
            TrajdistError: If the file is missing, is not valid YAML or is not a mapping.
        """
        if not config_path.is_file():
            raise TrajdistError(f"there is no config file {config_path}")
        try:
            with config_path.open("rb") as stream:
                settings = parse_yaml(stream.read(MAX_DOCUMENT_LENGTH + 1))
        except yaml.YAMLError as error:
            raise TrajdistError(f"{config_path} is not valid YAML: {error}") from None
        if not isinstance(settings, dict):
            raise TrajdistError(f"{config_path} must contain settings, as `key: value` lines")
        return self.flatten_settings(settings)

    def parse_arguments(self, arguments: Sequence[str]) -> FlatSettings:
        """Parse `key=value` arguments to flat settings, without validating them.

        Values are parsed as YAML, except that those of `string_keys` stay strings unless they are
        `null`. If a key is repeated, its last value applies.
        """
        return self.flatten_settings(dict(map(self._parse_argument, arguments)))

    def parse_mapping(self, overrides: Mapping[str, Any]) -> FlatSettings:
        """Convert Python values, by dotted key or by section, to flat settings.

        Strings are not parsed as YAML. Paths become strings, and tuples become lists.

        Raises:
            TrajdistError: If a value cannot be stored in a YAML file.
        """
        settings = {str(key): _to_yaml_value(value, str(key)) for key, value in overrides.items()}
        return self.flatten_settings(settings)

    def flatten_settings(self, settings: dict[str, Any]) -> FlatSettings:
        """Replace each section of `settings` by the dotted keys of its entries."""
        flat_settings: FlatSettings = {}
        for name, value in settings.items():
            is_section = isinstance(value, dict) or (value is None and name in self.section_names)
            if (
                is_section
                and name not in self.dotted_keys
                and not self._find_mapping_key(str(name))
            ):
                flat_settings |= {f"{name}.{key}": item for key, item in (value or {}).items()}
            else:
                flat_settings[str(name)] = value
        return flat_settings

    def merge_settings(self, *layers: FlatSettings) -> FlatSettings:
        """Merge `layers`, of which a later one overrides an earlier one.

        A key in `mapping_keys` replaces that whole mapping, and a longer key sets one entry of it.
        Within a layer the shorter keys apply first, so their order does not matter.

        Raises:
            TrajdistError: If a key addresses an entry of a value that is not a mapping.
        """
        merged: FlatSettings = {}
        for layer in layers:
            entry_keys = [key for key in layer if self._find_mapping_key(key)]
            merged |= {key: value for key, value in layer.items() if key not in entry_keys}
            for key in sorted(entry_keys, key=len):
                mapping_key = self._find_mapping_key(key)
                entry_names = key.removeprefix(f"{mapping_key}.").split(".")
                merged = _set_entry(merged, [mapping_key, *entry_names], layer[key], key)
        return merged

    def validate_settings(self, flat_settings: FlatSettings) -> Schema:
        """Build the schema's model from `flat_settings`.

        Raises:
            TrajdistError: If a key is unknown or a value is invalid. The message names the keys.
        """
        unknown_keys = [key for key in flat_settings if key not in self.dotted_keys]
        # The search for a suggestion is slow, so only the keys that the error lists get one.
        suggestions = [
            f"{key} (did you mean {self._find_closest_key(key)}?)"
            for key in unknown_keys[:MAX_LISTED_ERRORS]
        ]
        raise_if_errors("unknown settings", suggestions + unknown_keys[MAX_LISTED_ERRORS:])
        nested_settings: dict[str, Any] = {section: {} for section in self.section_names}
        for key, value in flat_settings.items():
            section, _, name = key.rpartition(".")
            (nested_settings[section] if section else nested_settings)[name] = value
        try:
            return self.schema.model_validate(nested_settings)
        except ValidationError as error:
            raise_if_errors("invalid settings", _format_validation_errors(error, flat_settings))
            raise
        except RuntimeError as error:  # from Path.expanduser, for an unknown ~user
            keys = ", ".join(key for key, value in flat_settings.items() if "~" in str(value))
            raise TrajdistError(f"cannot resolve the path in {keys}: {error}") from None

    def _parse_argument(self, argument: str) -> tuple[str, Any]:
        """Return the key and the value of one argument, parsed as `parse_arguments` describes."""
        key, separator, text = argument.partition("=")
        if not separator or not text:
            raise TrajdistError(f"expected a setting as key=value, but got {argument!r}")
        try:
            return key, text if key in self.string_keys and text != "null" else parse_yaml(text)
        except yaml.YAMLError as error:
            raise TrajdistError(f"cannot read the value of {key}: {error}") from None

    def _find_mapping_key(self, key: str) -> str:
        """Return the key of the mapping that `key` is an entry of, or an empty string."""
        return next((prefix for prefix in self.mapping_keys if key.startswith(f"{prefix}.")), "")

    def _find_closest_key(self, key: str) -> str:
        """Return the known key most similar to `key`, preferring the same last component."""
        name = key.rpartition(".")[2].lower()
        same_name_keys = [
            known_key for known_key in self.dotted_keys if known_key.rpartition(".")[2] == name
        ]
        return find_closest_match(key.lower(), same_name_keys or self.dotted_keys)


def _set_entry(mapping: Any, names: list[str], value: Any, key: str) -> dict[str, Any]:
    """Return a copy of `mapping` with `value` under the nested `names`, which come from `key`.

    The original is not modified, because a YAML alias can share it with another setting.
    """
    name, *inner_names = names
    if not name or len(names) > MAX_DEPTH:
        raise TrajdistError(f"{key} has an empty name, or is over {MAX_DEPTH} levels deep")
    if not isinstance(mapping, dict):
        raise TrajdistError(f"cannot set {key}: the parent of {name} is {mapping!r}, not a mapping")
    if inner_names:
        value = _set_entry(mapping.get(name, {}), inner_names, value, key)
    return mapping | {name: value}


def _to_yaml_value(value: Any, key: str, depth: int = 1) -> Any:
    """Convert the Python `value` of `key` to the types that a parsed YAML file has."""
    if depth > MAX_DEPTH:
        raise TrajdistError(f"{key} is nested more than {MAX_DEPTH} levels deep")
    if hasattr(value, "tolist"):  # a NumPy scalar or array
        value = value.tolist()
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {
            name: _to_yaml_value(item, f"{key}.{name}", depth + 1) for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_to_yaml_value(item, key, depth + 1) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TrajdistError(
        f"{key}={value!r} cannot be stored in a config. Use a number, a string, a path, or a list "
        "or mapping of those."
    )


def _iterate_dotted_keys(section_class: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of each setting in `section_class`, recursing into sections."""
    for name, field in section_class.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _iterate_dotted_keys(field.annotation, f"{prefix}{name}.")
        elif not field.exclude:
            yield prefix + name


def _format_validation_errors(error: ValidationError, flat_settings: FlatSettings) -> Iterator[str]:
    """Yield a message per pydantic error, with the key and value in `flat_settings` if any."""
    for details in error.errors():
        location = ".".join(map(str, details["loc"]))
        reason = details["msg"].removeprefix("Value error, ")
        given_keys = [key for key in flat_settings if f"{location}.".startswith(f"{key}.")]
        if len(details["loc"]) > 3:  # within an item of a list
            yield f"{location}: {reason}"
        elif details["type"] == "missing":
            yield f"{location} is required: add {location}=..."
        else:
            yield (
                f"{given_keys[0]}={flat_settings[given_keys[0]]}: {reason}"
                if given_keys
                else reason
            )
