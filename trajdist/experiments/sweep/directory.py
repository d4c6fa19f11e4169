"""The files of a sweep, and the index that assigns each grid point a stable trial directory."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from trajdist.config.loading import find_result_affecting_changes, load_config
from trajdist.config.reader import FlatSettings
from trajdist.config.schema import Config
from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.experiments.sweep.grid import Grid, format_value, select_values, serialize_point
from trajdist.utils.files import check_format_version, write_text

FORMAT_VERSION = 1
MAX_NAME_LENGTH = 150
MAX_VALUE_LENGTH = 40  # of one value in a trial's name
# The keys that select the files behind a trial's fingerprints, other than the main cohort.
FILE_KEYS = (
    *("data.extra", "init.snapshot", "init.temporal"),
    *("snapshot.backbone", "snapshot.weights", "temporal.backbone", "temporal.weights"),
)


class TrialRecord(BaseModel):
    """The stored description of a trial. The field names are part of the stored format.

    Attributes:
        config: The trial's resolved config.
        fingerprints: The hashes of its cohorts, the main one first, and of its initial weights.
    """

    config: dict[str, Any]
    fingerprints: list[str]


class TrialIndex(BaseModel):
    """The contents of trials.json. The field names are part of the stored format.

    Attributes:
        format_version: The version of this format.
        swept_keys: Every key that has been an axis in this directory.
        trials: Every trial that has been in a grid, by name, in the order of their addition.
    """

    format_version: int
    swept_keys: list[str]
    trials: dict[str, TrialRecord]


class Trial(NamedTuple):
    """One grid point.

    Attributes:
        name: The name of its run directory.
        values: The resolved value of each axis.
        config: Its config, whose `out` is that directory.
    """

    name: str
    values: FlatSettings
    config: Config


class SweepDirectory:
    """The paths of a sweep's files under `path`. Constructing it creates nothing on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.index_path = path / "trials.json"
        self.trials_directory = path / "trials"
        self.features_directory = path / "features"
        self.hparams_directory = path / "hparams"
        self.results_path = path / "sweep.json"
        self.table_path = path / "sweep.csv"
        self.best_link = path / "best"
        self.members_directory = path / "members"
        self.worker_config_path = path / ".worker-config.yaml"

    def read_index(self) -> TrialIndex:
        """Return the stored index, or an empty one if no sweep has started here.

        Raises:
            TrajdistError: If the directory holds a run, a study, or files that the sweep would
                replace and that no sweep wrote.
        """
        # The index is written first, so an output that exists before it is unrelated.
        unrelated_path = self._find_existing_output()
        if not self.index_path.exists():
            other_paths = (self.path / "config.yaml", self.path / "study.yaml")
            if self.path.is_file() or any(path.exists() for path in other_paths):
                raise TrajdistError(
                    f"{self.path} is in use, and not by a sweep. Choose another out=."
                )
            if unrelated_path:
                raise TrajdistError(
                    f"{unrelated_path} exists, and no sweep wrote it. Choose another out=."
                )
            return TrialIndex(format_version=FORMAT_VERSION, swept_keys=[], trials={})
        for link in [self.best_link, *self.members_directory.glob("*=*")]:
            if link.exists() and not link.is_symlink():
                raise TrajdistError(
                    f"{link} is not a symbolic link, and the sweep would replace it. Move it out "
                    f"of {self.path}."
                )
        try:
            contents = json.loads(self.index_path.read_bytes())
            check_format_version(self.index_path, contents["format_version"], FORMAT_VERSION)
            index = TrialIndex.model_validate(contents)
        except (KeyError, TypeError, ValueError):
            index = None
        if not index or not all(re.fullmatch(r"\w[\w.=,+-]*", name) for name in index.trials):
            raise TrajdistError(
                f"{self.index_path} is corrupt, or no sweep wrote it. Choose another out=."
            )
        return index

    def write_index(self, index: TrialIndex) -> None:
        """Write `index` to trials.json."""
        write_text(self.index_path, index.model_dump_json(indent=2) + "\n")

    def assign_trials(
        self, index: TrialIndex, grid: Grid, points: Sequence[tuple[Config, list[str]]]
    ) -> list[Trial]:
        """Match each grid point with its trial in `index`, and add the new ones to `index`.

        Args:
            index: The stored index, which is modified in memory.
            grid: The current grid.
            points: The config and the fingerprints of each of its points.

        Returns:
            The trial of each point.

        Raises:
            TrajdistError: If a stored trial differs in a key that was never swept, or in its data.
        """
        keys = index.swept_keys = list(dict.fromkeys([*index.swept_keys, *grid.axes]))
        changes = list(_find_base_changes(index, grid))
        main_fingerprints = {record.fingerprints[0] for record in index.trials.values()}
        if main_fingerprints - {points[0][1][0]}:
            changes.append("the images, labels, times or split of data.path changed")
        names_by_point = {
            serialize_point(select_values(record.config, keys)): name
            for name, record in index.trials.items()
        }
        fingerprints_by_files = {
            serialize_point(select_values(record.config, FILE_KEYS)): record.fingerprints
            for record in index.trials.values()
        }
        trials = []
        for config, fingerprints in points:
            settings = config.model_dump(mode="json")
            point = select_values(settings, keys)
            name = names_by_point.get(serialize_point(point))
            if name is None:
                name = _choose_trial_name(point, index)
                index.trials[name] = TrialRecord(config=settings, fingerprints=fingerprints)
            # A new trial must match the stored trials that name the same files.
            files_id = serialize_point(select_values(settings, FILE_KEYS))
            expected = fingerprints_by_files.get(files_id, index.trials[name].fingerprints)
            if expected[1:] != fingerprints[1:]:
                changes.append("a cohort in data.extra, or a file of initial weights, changed")
            trial_config = config.model_copy(update={"out": self.trials_directory / name})
            trials.append(Trial(name, select_values(settings, grid.axes), trial_config))
        raise_if_errors(
            f"{self.path} contains another sweep. Choose another out=, or undo",
            dict.fromkeys(changes),
        )
        return trials

    def link_selected_trials(self, names: Sequence[str]) -> None:
        """Link `best` to a single trial, or `members/NAME` to each of several. Remove other links.

        Results of `evaluate` are stored behind the link, in the trial's own directory, so they stay
        with their weights when the selection changes.
        """
        if len(names) == 1:
            targets = {self.best_link: Path(self.trials_directory.name, names[0])}
        else:
            trials_directory = Path("..", self.trials_directory.name)
            targets = {self.members_directory / name: trials_directory / name for name in names}
        for link in [self.best_link, *self.members_directory.glob("*")]:
            if link.is_symlink() and link not in targets:
                link.unlink()
        for link, target in targets.items():
            link.parent.mkdir(exist_ok=True)
            temporary_link = link.with_name(".link.partial")
            temporary_link.unlink(missing_ok=True)
            temporary_link.symlink_to(target, target_is_directory=True)
            temporary_link.replace(link)
        if self.members_directory.is_dir() and not any(self.members_directory.iterdir()):
            self.members_directory.rmdir()

    def _find_existing_output(self) -> Path | None:
        """Return the first existing path that a sweep would replace or write into."""
        paths = (
            *(self.results_path, self.table_path, self.best_link, self.members_directory),
            *(self.trials_directory, self.hparams_directory, self.worker_config_path),
        )
        return next((path for path in paths if path.exists() or path.is_symlink()), None)


def _find_base_changes(index: TrialIndex, grid: Grid) -> Iterator[str]:
    """Yield each setting in which a stored trial differs from its rebuild on the current base."""
    for record in index.trials.values():
        stored_config = load_config(overrides=record.config)
        try:
            config = grid.build_config(select_values(record.config, index.swept_keys))
        except TrajdistError as error:
            yield f"an earlier trial's values are invalid with the new settings: {error}"
        else:
            yield from find_result_affecting_changes(stored_config, config, ignored_keys=())


def _choose_trial_name(point: FlatSettings, index: TrialIndex) -> str:
    """Return `key=value,key=value` in shell-safe characters, with a number if `index` has it."""
    pairs = []
    for key, value in point.items():
        text = format_value(value)
        text = Path(text).name if isinstance(value, str) else text
        pairs.append(f"{_sanitize_text(key)}={_sanitize_text(text)[:MAX_VALUE_LENGTH] or 'empty'}")
    name = ",".join(pairs)[:MAX_NAME_LENGTH]
    used_names = {used_name.lower() for used_name in index.trials}  # file systems may ignore case
    candidates = chain([name], (f"{name}-{number}" for number in count(2)))
    return next(candidate for candidate in candidates if candidate.lower() not in used_names)


def _sanitize_text(text: str) -> str:
    """Replace each run of characters that a shell or a file system could interpret with `_`."""
    return re.sub(r"[^A-Za-z0-9_.+-]+", "_", text).strip("_")
