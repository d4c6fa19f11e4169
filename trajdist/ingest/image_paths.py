"""Resolve the image names in a table, which may omit the directory or extension, to files."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path, PurePosixPath

from trajdist.errors import TrajdistError
from trajdist.imaging.features import FEATURE_SUFFIXES
from trajdist.imaging.images import IMAGE_SUFFIXES, VOLUME_SUFFIXES
from trajdist.imaging.preprocessing import Preprocessing
from trajdist.ingest.diagnostics import BAD_IMAGE_CAUSE
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import Cells, is_punctuation, normalize_text

TEMPORARY_SUFFIX = ".partial"
KNOWN_SUFFIXES = IMAGE_SUFFIXES + VOLUME_SUFFIXES + FEATURE_SUFFIXES
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
NON_DICOM_SUFFIXES = tuple(suffix for suffix in KNOWN_SUFFIXES if suffix not in DICOM_SUFFIXES)


def get_input_suffixes(preprocessing: Preprocessing) -> tuple[str, ...]:
    """Return the extensions of the files that `preprocessing` can read."""
    if preprocessing.volume:
        return (*VOLUME_SUFFIXES, ".tif", ".tiff", *DICOM_SUFFIXES)
    return FEATURE_SUFFIXES if preprocessing.features else IMAGE_SUFFIXES


def walk_files(directory: Path) -> Iterator[str]:
    """Yield the relative path of each file under `directory`, in a deterministic order.

    Symbolic links are followed. Files and directories whose names start with `.` or end with
    `TEMPORARY_SUFFIX` are omitted.
    """
    visited = set()
    for parent, directory_names, file_names in os.walk(
        directory, onerror=_raise_error, followlinks=True
    ):
        if (real_path := os.path.realpath(parent)) in visited:  # symbolic links can form a cycle
            directory_names.clear()
            continue
        visited.add(real_path)
        directory_names[:] = sorted(filter(_is_visible, directory_names))
        relative_parent = Path(parent).relative_to(directory).as_posix()
        for name in sorted(filter(_is_visible, file_names)):
            yield name if relative_parent == "." else f"{relative_parent}/{name}"


def find_hidden_entries(directory: Path) -> Iterator[str]:
    """Yield the relative paths that `walk_files` omits, except `pack`'s temporary files."""
    visited = set()
    for parent, directory_names, file_names in os.walk(directory, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            directory_names.clear()
            continue
        visited.add(real_path)
        for name in [*file_names, *(f"{name}/" for name in directory_names)]:
            if name.startswith(".") and TEMPORARY_SUFFIX not in name:
                yield f"{Path(parent).relative_to(directory).as_posix()}/{name}".removeprefix("./")
        directory_names[:] = sorted(filter(_is_visible, directory_names))


def strip_image_suffix(name: str) -> str:
    """Remove a known extension of an image, volume or feature file from `name`.

    Other suffixes are kept, because a DICOM file is often named after a UID, which contains dots.
    """
    suffix = next(filter(name.lower().endswith, KNOWN_SUFFIXES), "")
    return name[: len(name) - len(suffix)]


def locate_images(
    table: Table,
    image_names: Cells,
    image_directory: Path,
    preferred_suffixes: tuple[str, ...] = IMAGE_SUFFIXES,
    allow_directories: bool = False,
    noun: str = "image",
) -> Cells:
    """Return the path of each row whose image name matches exactly one file.

    Blank names are ignored. Names with no match or several are reported to `table` as invalid.

    Args:
        table: The table, to which invalid rows are reported.
        image_names: The name in each row.
        image_directory: The directory to search.
        preferred_suffixes: If several files match and some have these extensions, only those count.
        allow_directories: Whether a name that matches no file may match a directory.
        noun: `image` or `mask`, for the messages.
    """
    if not image_directory.is_dir():
        raise TrajdistError(f"the {noun} directory {image_directory} does not exist")
    image_names = image_names[image_names != ""]
    finder = _ImageFileFinder(image_directory)

    def find_paths(name: str) -> list[str]:
        paths = finder.find_files(name.replace("\\", "/"))
        if not paths and allow_directories:
            return finder.find_directories(name.replace("\\", "/"))
        return [path for path in paths if path.lower().endswith(preferred_suffixes)] or paths

    matches = image_names.map(find_paths)
    match_counts = matches.map(len)
    table.reject_rows(
        image_names[match_counts == 0],
        f"no such {noun} in {image_directory} (set the {noun} directory with --{noun}s)",
        cause=BAD_IMAGE_CAUSE,
    )
    ambiguous_names = image_names[match_counts > 1]
    table.reject_rows(
        ambiguous_names.map(lambda name: f"{name} could be {' or '.join(find_paths(name)[:3])}"),
        f"several {noun}s have this name (--{noun}s narrows the search)",
    )
    return matches[match_counts == 1].map(lambda files: files[0])


class _ImageFileFinder:
    """A search for files by partial path. The directory is listed at most once, on demand."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def find_files(self, image_name: str) -> list[str]:
        """Return the files whose path ends with `image_name`, with or without an extension.

        Directories in `image_name` must match too, or `p1/a.png` could resolve to `p2/a.png`.
        """
        if (exact_path := self.directory / image_name).is_file():
            return [str(exact_path)]
        if "/" in image_name and self._is_directory(image_name):
            return []
        return self._match_paths(image_name, self._files_by_stem)

    def find_directories(self, name: str) -> list[str]:
        """Return the directories whose path ends with `name`."""
        if self._is_directory(name):
            return [str(self.directory / name)]
        return self._match_paths(name.rstrip("/"), self._directories_by_stem)

    def _is_directory(self, name: str) -> bool:
        """Return whether `name` is the path of a directory, and not a placeholder such as `/`."""
        return not is_punctuation(name) and (self.directory / name).is_dir()

    def _match_paths(self, name: str, paths_by_stem: dict[str, list[str]]) -> list[str]:
        """Return the paths that end with `name`, ignoring case and spacing only if none does."""
        path_suffix = f"/{name.removeprefix('./')}"
        candidates = paths_by_stem.get(_get_normalized_stem(path_suffix), [])
        for normalize in (str, normalize_text):
            if matches := [
                str(self.directory / path)
                for path in candidates
                if any(
                    normalize(f"/{variant}").endswith(normalize(path_suffix))
                    for variant in (path, strip_image_suffix(path))
                )
            ]:
                return matches
        return []

    @cached_property
    def _files_by_stem(self) -> dict[str, list[str]]:
        return _group_by_stem(walk_files(self.directory))

    @cached_property
    def _directories_by_stem(self) -> dict[str, list[str]]:
        files = chain.from_iterable(self._files_by_stem.values())
        parents = {PurePosixPath(parent) for parent in {file.rpartition("/")[0] for file in files}}
        directories = {str(path) for parent in parents for path in (parent, *parent.parents)}
        return _group_by_stem(sorted(directories - {"."}))


def _group_by_stem(paths: Iterable[str]) -> dict[str, list[str]]:
    """Return `paths`, keyed by `_get_normalized_stem`."""
    groups = defaultdict(list)
    for path in paths:
        groups[_get_normalized_stem(path)].append(path)
    return groups


def _get_normalized_stem(path: str) -> str:
    """Return the base name of `path` without its image extension, after `normalize_text`."""
    return normalize_text(strip_image_suffix(path.rpartition("/")[2]))


def _is_visible(name: str) -> bool:
    """Return whether `name` neither starts with `.` nor ends with `TEMPORARY_SUFFIX`."""
    return not name.startswith(".") and not name.endswith(TEMPORARY_SUFFIX)


def _raise_error(error: OSError) -> None:
    raise error
