"""Atomic writes, directory locks, and checks of paths, URLs and format versions.

After a crash during an atomic write, the path holds either the old or the complete new contents.
"""

import errno
import fcntl
import glob
import hashlib
import os
import platform
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING
from urllib.parse import urlsplit

import psutil

from trajdist.errors import TrajdistError
from trajdist.utils.logging import get_logger

if TYPE_CHECKING:
    import pandas as pd

logger = get_logger(__name__)

LOCK_TIMEOUT_SECONDS = 3
STALE_WRITE_TIMEOUT_SECONDS = 24 * 3600
MAX_TEMPORARY_NAME_LENGTH = 50  # characters of up to 4 bytes, within a file name's 255
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


@contextmanager
def write_atomically(
    path: Path, private: bool = False, keep_existing: bool = False
) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which then becomes `path` in one rename.

    The temporary path has the name of `path`, inside a directory that only this writer uses, so
    concurrent writers need no lock, and nobody else can read the contents before the rename.

    It also removes the temporary directories that killed writers of `path` left behind.

    Args:
        path: The final path. Its parent directories are created.
        private: Whether only the owner may read the result, whatever the umask.
        keep_existing: Whether to discard a directory if another writer has published `path` first.
    """
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name[:MAX_TEMPORARY_NAME_LENGTH]}."
    _remove_stale_writes(path.parent, prefix)
    writer_id = f"{_get_host_id()}-{os.getpid()}-"
    with TemporaryDirectory(
        ".partial", prefix + writer_id, path.parent, ignore_cleanup_errors=True
    ) as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        if private:
            temporary_path.chmod(temporary_path.stat().st_mode & ~(stat.S_IRWXG | stat.S_IRWXO))
        for written_path in [*temporary_path.rglob("*"), temporary_path]:
            _fsync_path(written_path)
        try:
            temporary_path.replace(path)
        except OSError as error:
            if not (keep_existing and error.errno in (errno.ENOTEMPTY, errno.EEXIST)):
                raise
        _fsync_path(path.parent)


def write_text(path: Path, text: str, private: bool = False) -> None:
    """Write UTF-8 `text` to `path` atomically. If `private`, only the owner can read it."""
    with write_atomically(path, private) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """Write `table` atomically as CSV, with spreadsheet formulas escaped.

    Only the owner can read the file, because its rows identify patients.
    """
    import pyarrow as pa

    text_table = escape_formulas(table)
    for index, (_, column) in enumerate(table.items()):
        # Arrow formats floats several times as fast as pandas, but it would write 1.0 as 1.
        if str(column.dtype) in ("float32", "float64") and not (column % 1 == 0).any():
            text_table.isetitem(index, pa.array(column).cast(pa.string()).to_numpy(False))
    with write_atomically(path, private=True) as temporary_path:
        text_table.to_csv(temporary_path, index=False)


def escape_formulas(table: "pd.DataFrame") -> "pd.DataFrame":
    """Return a copy of `table` in which a spreadsheet would evaluate no cell or column name."""
    escaped_table = table.rename(columns=_escape_formula)
    for index, (_, column) in enumerate(table.items()):
        if column.dtype.kind not in "biuf" and any(
            isinstance(cell, str) for cell in column.unique()
        ):
            escaped_table.isetitem(index, column.map(_escape_formula).array)
    return escaped_table


def check_output_path(
    path: Path,
    has_output_format: Callable[[Path], bool],
    input_paths: Iterable[Path | str] = (),
    overwrite: bool = False,
) -> None:
    """Check that a command may write the file `path`.

    Args:
        path: The output file.
        has_output_format: Tests whether an existing file is one that this command writes. Raising
            `ValueError` is equivalent to returning False.
        input_paths: The files that the command reads. Even `overwrite` does not replace them.
        overwrite: Whether `--overwrite` was given.

    Raises:
        TrajdistError: If `path` is an input, is not a regular file, or holds unrelated contents.
    """
    if not path.exists():
        return
    if any(Path(source).exists() and path.samefile(source) for source in input_paths):
        raise TrajdistError(f"cannot write {path}: the file is one of the inputs")
    if not path.is_file():
        raise TrajdistError(f"cannot write {path}: the path exists, and is not a regular file")
    with suppress(ValueError):
        if overwrite or path.stat().st_size == 0 or has_output_format(path):
            return
    raise TrajdistError(
        f"{path} exists, and is not an earlier output of this command. Choose another path, or "
        "add --overwrite to replace it."
    )


def compute_sha256(source: Path | bytes) -> str:
    """Return the hexadecimal SHA-256 digest of a file or of bytes."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_url(location: str) -> bool:
    """Return whether `location` starts with a URL scheme, such as `https://` or `s3://`."""
    return re.match(r"[a-z][a-z0-9]+://", location) is not None


def reject_url_credentials(location: str) -> str:
    """Return `location` unchanged, after checking that it cannot contain credentials.

    Raises:
        TrajdistError: If `location` is a URL with user information or a query string.
    """
    if is_url(location) and ("@" in urlsplit(location).netloc or "?" in location):
        raise TrajdistError("a password or token in a URL would be logged; see docs/scale.md")
    return location


@contextmanager
def acquire_lock(directory: Path, activity: str) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, or log a warning if its file system has no locks.

    The kernel releases the lock when the process exits. Child processes do not inherit it.

    Args:
        directory: The directory to lock. It is created if necessary.
        activity: Completes the error message "another job is ...", such as "training".

    Raises:
        TrajdistError: If another process still holds the lock after `LOCK_TIMEOUT_SECONDS`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".lock").open("a") as file:
        try:
            _lock_with_retries(file)
        except BlockingIOError:
            raise TrajdistError(f"another job is {activity} in {directory}") from None
        except OSError as error:
            logger.warning(
                f"cannot lock {directory} ({error.strerror}). Run only one job in this directory."
            )
        yield


@contextmanager
def wait_for_lock(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, blocking until other processes have released it.

    This lock is independent of the one in `acquire_lock`. `directory` is created if necessary. If
    its file system has no locks, the context runs unlocked, without a warning.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / ".turn").open("a") as file:
        with suppress(OSError):  # the file system does not support locks
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield


def check_format_version(path: Path | str, actual_version: object, latest_version: int) -> None:
    """Raise `TrajdistError` unless the format version of `path` is from 1 to `latest_version`."""
    if actual_version not in range(1, latest_version + 1):
        supported = "version 1" if latest_version == 1 else f"versions 1 to {latest_version}"
        raise TrajdistError(
            f"{path} has format version {actual_version}, but this trajdist reads {supported}. "
            "Upgrade trajdist."
        )


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would evaluate, such as `=A1`."""
    if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES):
        return cell if re.fullmatch(r"[-+]\d*\.?\d+([eE][-+]?\d+)?", cell) else f"'{cell}"
    return cell


def _lock_with_retries(file: IO[str]) -> None:
    """Lock `file`, or raise `BlockingIOError` after `LOCK_TIMEOUT_SECONDS`.

    A process that was just killed may not have released its lock yet.
    """
    for _ in range(LOCK_TIMEOUT_SECONDS):
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(1)
    raise BlockingIOError


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _get_host_id() -> str:
    """Return the first 8 hexadecimal digits of the SHA-256 digest of the host name."""
    return compute_sha256(platform.node().encode())[:8]


def _remove_stale_writes(parent_directory: Path, prefix: str) -> None:
    """Remove the temporary directories with `prefix` that killed writers left behind.

    A process on another host cannot be queried, so its directory is removed only if it was not
    modified for `STALE_WRITE_TIMEOUT_SECONDS`.
    """
    for directory in parent_directory.glob(f"{glob.escape(prefix)}*.partial"):
        writer_match = re.fullmatch(r"([0-9a-f]{8})-(\d+)-\w+", directory.stem.removeprefix(prefix))
        if not writer_match:
            continue
        host_id, pid = writer_match.groups()
        with suppress(OSError):  # another writer has removed it, or another user owns it
            if host_id == _get_host_id():
                is_abandoned = not psutil.pid_exists(int(pid))
            else:
                paths = [directory, *directory.rglob("*")]
                last_modified_time = max(path.stat().st_mtime for path in paths)
                is_abandoned = time.time() - last_modified_time > STALE_WRITE_TIMEOUT_SECONDS
            if is_abandoned:
                shutil.rmtree(directory)
