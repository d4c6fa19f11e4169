"""Checks of the encoders' settings, and the form in which a model file stores them."""

from collections.abc import Iterator
from pathlib import Path

from trajdist.config.schema import Config, EncoderConfig
from trajdist.errors import raise_if_errors
from trajdist.models.base import Model
from trajdist.models.encoders.backbone import find_backbones
from trajdist.models.encoders.sources import HUB_PREFIXES, remove_local_paths
from trajdist.models.spec import VERSION_3_ENCODER_KEYS, ModelSpec

BRANCH_NAMES = ("snapshot", "temporal")
MODEL_FILE_SUFFIXES = (".json", ".safetensors", ".bin", ".pth")


def check_encoder_settings(config: Config) -> None:
    """Raise `TrajdistError` if an encoder's file is missing, or a setting would have no effect."""
    raise_if_errors("invalid backbone settings", _find_setting_errors(config))


def list_encoder_files(config: Config) -> list[Path]:
    """List the local files that define or initialize the backbones that `init` does not."""
    paths: list[Path] = []
    for branch in BRANCH_NAMES:
        encoder: EncoderConfig = getattr(config, branch)
        if getattr(config.init, branch):
            continue
        paths += [encoder.weights] if encoder.weights else []
        if directory := encoder.local_directory:  # `check_encoder_settings` reports a missing one
            paths += [path for path in directory.glob("*") if path.suffix in MODEL_FILE_SUFFIXES]
    return sorted(paths)


def describe_built_encoders(model: Model) -> ModelSpec:
    """Return `model.spec` with each encoder's architecture, and without its local paths."""
    built_configs = {
        id(backbone.requested_config): backbone.config for backbone in find_backbones(model)
    }
    encoders = {branch: getattr(model.spec, branch) for branch in BRANCH_NAMES}
    return model.spec.model_copy(
        update={
            branch: built_configs.get(id(encoder)) or remove_local_paths(encoder)
            for branch, encoder in encoders.items()
        }
    )


def inherit_encoder_source(spec: ModelSpec, source_spec: ModelSpec, branch: str) -> ModelSpec:
    """Return `spec` with what an `init` run resolved for `branch`, so that no file is read again.

    That is the normalization, unless `spec` sets one, and the architecture, if both runs name the
    same Hub repository or both name a local directory.
    """
    encoder: EncoderConfig = getattr(spec, branch)
    source: EncoderConfig = getattr(source_spec, branch)
    update = {key: getattr(encoder, key) or getattr(source, key) for key in ("mean", "std")}
    update["architecture"] = source.architecture
    is_local_source = source.architecture and not source.backbone.startswith(HUB_PREFIXES)
    if is_local_source and encoder.local_directory:
        update["backbone"] = source.backbone
    if (options := remove_local_paths(encoder).options) == source.options:
        update["options"] = options
    return spec.model_copy(update={branch: encoder.model_copy(update=update)})


def _find_setting_errors(config: Config) -> Iterator[str]:
    """Yield a message for each error that `check_encoder_settings` reports."""
    for branch in BRANCH_NAMES:
        encoder: EncoderConfig = getattr(config, branch)
        if not getattr(config.init, branch):
            if encoder.weights and not encoder.weights.is_file():
                yield (
                    f"{branch}.weights={encoder.weights} is not a file. For a model's directory, "
                    f"set {branch}.backbone=local-dir:DIRECTORY."
                )
            if encoder.local_directory and not encoder.local_directory.is_dir():
                yield f"{branch}.backbone names {encoder.local_directory}, which is not a directory"
        if encoder.lora_rank and {branch, f"{branch}.backbone"} & set(config.train.freeze):
            yield f"train.freeze would freeze the LoRA adapters too. Set {branch}.lora_rank=0."
    if config.temporal.shares_backbone:
        for key in sorted({"weights", *VERSION_3_ENCODER_KEYS}):
            if getattr(config.temporal, key):
                yield f"temporal.{key} has no effect with temporal.backbone=shared. Remove it."
