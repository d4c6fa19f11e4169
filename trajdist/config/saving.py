"""Saving the resolved config of a run or a study, without losing a file that the user wrote."""

import shutil
from itertools import count
from pathlib import Path

import yaml

from trajdist.config.loading import CONFIG_READER, to_yaml
from trajdist.config.schema import Config
from trajdist.config.yaml_parser import parse_yaml
from trajdist.utils.files import write_text
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)


def is_generated_config(path: Path) -> bool:
    """Return whether the valid config at `path` is unedited output of `to_yaml`.

    Such a file has no comments or custom layout. It lists every setting of the release that wrote
    it, which is more than half of the current ones for every release.
    """
    contents = path.read_bytes()
    settings = parse_yaml(contents)
    is_complete = 2 * len(CONFIG_READER.flatten_settings(settings)) > len(CONFIG_READER.dotted_keys)
    return is_complete and yaml.safe_dump(settings, sort_keys=False).encode() == contents


def save_config(path: Path, config: Config) -> None:
    """Write `config` to `path`, unless the file there has exactly these settings.

    If the user has edited that file, it is first copied to `NAME.edited-N.yaml`.
    """
    if path.exists():
        if parse_yaml(path.read_bytes()) == config.model_dump(mode="json"):
            return
        if not is_generated_config(path):
            candidates = (path.with_suffix(f".edited-{number}.yaml") for number in count(1))
            backup_path = next(candidate for candidate in candidates if not candidate.exists())
            shutil.copy2(path, backup_path)
            logger.info(
                f"{path} now has the resolved settings. Your edited version is {backup_path}."
            )
    write_text(path, to_yaml(config))
