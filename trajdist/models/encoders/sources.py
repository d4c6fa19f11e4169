"""Backbones that a Hub repository or a local directory describes with a `config.json`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import timm
from huggingface_hub import hf_hub_download

from trajdist.config.fields import LOCAL_DIRECTORY_PREFIX
from trajdist.config.schema import Architecture, EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.models.encoders.transformers_encoder import describe_transformers_model

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
# The keys of timm's `config.json` and of `options` that locate files or name classes.
TIMM_OMITTED_KEYS = {
    *("file", "url", "checkpoint_path", "cache_dir"),
    *("labels", "label_names", "label_descriptions"),
}


def resolve_architecture[Config: EncoderConfig](config: Config) -> Config:
    """Return `config` with the `architecture` of an `hf-hub:` or `local-dir:` backbone.

    For a transformers model, `mean` and `std` default to those of its image processor. Any other
    config, and one that has its architecture, is returned unchanged.

    Raises:
        TrajdistError: If the model's description cannot be read, or is not a supported model's.
    """
    if config.architecture or not (
        config.local_directory or config.backbone.startswith(HUB_PREFIXES)
    ):
        return config
    settings = _read_json(config, "config.json")
    if "architecture" in settings:
        architecture = Architecture(
            library="timm", library_version=timm.__version__, config=_omit_timm_keys(settings)
        )
        return config.model_copy(update={"architecture": architecture})
    if "model_type" not in settings:
        raise TrajdistError(
            f"the config.json of {config.backbone} is in neither timm's format nor transformers'. "
            "Name the matching timm model as the backbone, and its file as `weights`."
        )
    architecture = describe_transformers_model(settings, config.backbone)
    normalization = {} if config.mean and config.std else _read_normalization(config)
    normalization |= config.model_dump(include={"mean", "std"}, exclude_none=True)
    return config.model_copy(update={"architecture": architecture, **normalization})


def remove_local_paths[Config: EncoderConfig](config: Config) -> Config:
    """Return `config` without the paths of its initial weights, which a model file must not have.

    The name of a `local-dir:` backbone becomes that of its architecture.
    """
    update: dict[str, Any] = {"weights": None, "pretrained": config.is_pretrained}
    if config.local_directory:
        settings = config.architecture.config if config.architecture else {}
        update["backbone"] = settings.get("architecture") or settings.get("model_type", "local")
    if config.architecture or timm.is_model(config.backbone):
        update["options"] = _omit_timm_keys(config.options)
    return config.model_copy(update=update)


@contextmanager
def provide_timm_name(config: EncoderConfig, needs_source: bool) -> Iterator[str]:
    """Yield a name from which timm builds `config.backbone`.

    Args:
        config: The encoder's config.
        needs_source: Whether timm must find the published weights under that name. Otherwise a
            stored architecture is provided in a temporary directory.
    """
    if needs_source or not config.architecture:
        yield config.backbone
        return
    with TemporaryDirectory() as directory:
        Path(directory, "config.json").write_text(json.dumps(config.architecture.config))
        yield LOCAL_DIRECTORY_PREFIX + directory


def _omit_timm_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a copy of the nested `settings` without `TIMM_OMITTED_KEYS`."""
    return {
        key: _omit_timm_keys(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in TIMM_OMITTED_KEYS
    }


def _read_normalization(config: EncoderConfig) -> dict[str, Any]:
    """Return the `mean` and `std` of a transformers model's image processor."""
    hint = "Set `mean` and `std` in the backbone's section to the model's input normalization."
    try:
        settings = _read_json(config, "preprocessor_config.json")
    except TrajdistError as error:
        try:  # a model of images and text has one file for both
            settings = _read_json(config, "processor_config.json")["image_processor"]
        except (KeyError, TrajdistError):
            raise TrajdistError(f"{error}\n{hint}") from None
    if settings.get("do_normalize") is False:
        settings = {"image_mean": 0, "image_std": 1}
    try:
        values = {"mean": settings["image_mean"], "std": settings["image_std"]}
        return EncoderConfig(backbone="", **values).model_dump(include=set(values))
    except (KeyError, ValueError):
        raise TrajdistError(
            f"the image processor of {config.backbone} has no valid image_mean and image_std. "
            + hint
        ) from None


def _read_json(config: EncoderConfig, filename: str) -> dict[str, Any]:
    """Read a JSON object from the directory or the Hub repository that `config.backbone` names."""
    try:
        if config.local_directory:
            path = config.local_directory / filename
        else:
            repository, _, revision = config.backbone.partition(":")[2].partition("@")
            cache_directory = config.options.get("cache_dir")
            path = Path(
                hf_hub_download(
                    repository, filename, revision=revision or None, cache_dir=cache_directory
                )
            )
        return dict(json.loads(path.read_bytes()))
    except Exception as error:  # huggingface_hub and its HTTP client raise many types
        hint = (
            "\nA gated model needs `hf auth login`. If this machine is offline, see "
            "docs/training.md."
        )
        raise TrajdistError(
            f"cannot read the {filename} of {config.backbone}: {error}"
            f"{'' if config.local_directory else hint}"
        ) from None
