"""The base class of the config sections, and the types that validate and normalize their fields."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from trajdist.registry import is_plugin_file
from trajdist.utils.files import is_url, reject_url_credentials

LOCAL_DIRECTORY_PREFIX = "local-dir:"  # of a backbone that names a model's directory, as in timm


class BaseConfig(BaseModel):
    """An immutable config section that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )


def _resolve_cohort_location(location: str) -> str:
    """Make a local path absolute, or check that a URL contains no credentials."""
    return (
        reject_url_credentials(location)
        if is_url(location)
        else str(Path(location).expanduser().resolve())
    )


def _to_list(value: Any) -> Any:
    """Wrap a string in a list, and return any other value unchanged."""
    return [value] if isinstance(value, str) else value


def _resolve_plugin_files(plugins: list[str]) -> list[str]:
    """Make the paths of plugin files absolute, and leave module names unchanged."""
    return [
        str(Path(plugin).expanduser().resolve()) if is_plugin_file(plugin) else plugin
        for plugin in plugins
    ]


def _resolve_backbone_directory(backbone: str) -> str:
    """Make the path of a `local-dir:` backbone absolute, and leave other names unchanged."""
    if not backbone.startswith(LOCAL_DIRECTORY_PREFIX):
        return backbone
    directory = Path(backbone.removeprefix(LOCAL_DIRECTORY_PREFIX))
    return f"{LOCAL_DIRECTORY_PREFIX}{directory.expanduser().resolve()}"


def _to_channel_values(value: Any) -> Any:
    """Repeat a number for each of the three channels, and return any other value unchanged."""
    return [value] * 3 if isinstance(value, int | float) else value


Fraction = Annotated[float, Field(ge=0, lt=1)]
ResolvedPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().resolve())]
# Links are kept, because a link's suffix names the file format and its target's may not.
AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
BackboneName = Annotated[str, AfterValidator(_resolve_backbone_directory)]
type ChannelValues[Value] = Annotated[
    list[Value], Field(min_length=3, max_length=3), BeforeValidator(_to_channel_values)
]
NameList = Annotated[list[str], BeforeValidator(_to_list)]
PluginList = Annotated[NameList, AfterValidator(_resolve_plugin_files)]
CohortLocation = Annotated[str, BeforeValidator(str), AfterValidator(_resolve_cohort_location)]
