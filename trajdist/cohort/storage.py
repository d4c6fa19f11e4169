"""Read the files of a cohort from a local directory or a URL, through fsspec."""

import re
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from textwrap import shorten
from typing import Any

import fsspec
import pyarrow as pa

from trajdist.cohort.remote_options import build_filesystem_options, format_unsent_credentials_hint
from trajdist.errors import TrajdistError
from trajdist.utils.files import compute_sha256, is_url, reject_url_credentials

RETRY_DELAYS_SECONDS = (0, 0.1, 0.3, 1, 2, 4, 8, 15)
MAX_ERROR_REASON_LENGTH = 200
RETRYABLE_STATUS_CODES = (408, 429)  # the HTTP client errors that are transient


class MissingFileError(TrajdistError):
    """A file that does not exist in the store."""


class RequestRejectedError(TrajdistError):
    """A request that failed with a permission error or a non-retryable HTTP client error."""


class CohortStore:
    """Read access to the files under `location`, which is a local directory or a URL.

    A failed remote request is retried after each of `RETRY_DELAYS_SECONDS`. A read that still fails
    raises `TrajdistError`, or its subclass `MissingFileError` or `RequestRejectedError`.
    """

    def __init__(self, location: str | Path) -> None:
        self.location = reject_url_credentials(str(location)).rstrip("/")
        self.is_remote = is_url(self.location)

    def get_url(self, file_name: str) -> str:
        """Return the URL or local path of `file_name`."""
        return f"{self.location}/{file_name}"

    def get_file_size(self, file_name: str) -> int | None:
        """Return the size of `file_name` in bytes, or None if it does not exist."""
        try:
            size = self._request_with_retries(
                file_name, lambda filesystem, url: filesystem.size(url)
            )
        except MissingFileError:
            return None
        return int(size)

    def is_file_accessible(self, file_name: str) -> bool:
        """Return whether the optional file `file_name` exists.

        A rejected request counts as an absent file, because some servers send 403 instead of 404.
        """
        try:
            return self.get_file_size(file_name) is not None
        except RequestRejectedError:
            return False

    def read_bytes(self, file_name: str) -> bytes:
        """Return the contents of `file_name`."""
        return self._request_with_retries(
            file_name, lambda filesystem, url: bytes(filesystem.cat_file(url))
        )

    def read_range(self, file_name: str, start: int, end: int) -> bytes:
        """Return the bytes of `file_name` from offset `start` up to, but excluding, `end`.

        Raises:
            TrajdistError: If the file is too short, or the server does not support range requests.
        """

        def request_range(filesystem: Any, url: str) -> bytes | None:
            """Return the byte range, or None if fsspec reports that the server ignored it."""
            try:
                data = filesystem.cat_file(url, start=start, end=end)
            except ValueError as error:
                if "range requests" in str(error):  # the server sent the whole file
                    return None
                raise
            if len(data) < end - start:
                # Without a Content-Length header, the HTTP client cannot detect truncation.
                raise EOFError(f"received {len(data)} of {end - start} bytes")
            return bytes(data)

        data = self._request_with_retries(file_name, request_range)
        if data is None or len(data) > end - start:
            raise TrajdistError(
                f"the server of {self.get_url(file_name)} sends whole files in response to range "
                "requests. Use a server that supports them, or copy the cohort with data.stage."
            )
        return data

    def read_buffer_with_digest(self, file_name: str) -> tuple[Any, str]:
        """Return `file_name` as an Arrow buffer, and its SHA-256 digest.

        A local file is memory-mapped instead of loaded.
        """
        if self.is_remote:
            data = self.read_bytes(file_name)
            return pa.py_buffer(data), compute_sha256(data)
        digest = self.compute_sha256(file_name)
        return pa.memory_map(self.get_url(file_name)).read_buffer(), digest

    def compute_sha256(self, file_name: str) -> str:
        """Return the hexadecimal SHA-256 digest of `file_name`."""
        if self.is_remote:
            return compute_sha256(self.read_bytes(file_name))
        return self._request_with_retries(file_name, lambda _, url: compute_sha256(Path(url)))

    def copy_file(self, file_name: str, target_path: Path) -> None:
        """Copy `file_name` to the local `target_path`."""
        if self.is_remote:
            self._request_with_retries(
                file_name, lambda filesystem, url: filesystem.get_file(url, str(target_path))
            )
        else:
            shutil.copyfile(self.get_url(file_name), target_path)

    def _request_with_retries[T](self, file_name: str, request: Callable[[Any, str], T]) -> T:
        """Return `request(filesystem, url)`, retrying transient failures of a remote store."""
        filesystem, url = self._get_filesystem(), self.get_url(file_name)
        retry_delays = list(RETRY_DELAYS_SECONDS if self.is_remote else ())
        while True:
            try:
                return request(filesystem, url)
            except Exception as error:  # each fsspec backend has its own exception types
                # fsspec wraps any failure of an HTTP size request in a FileNotFoundError.
                cause = (error.__cause__ or error) if url.startswith("http") else error
                status = getattr(cause, "status", 0)
                if isinstance(cause, FileNotFoundError) or status == 404:
                    hint = format_unsent_credentials_hint(url)
                    raise MissingFileError(f"{url} is missing{hint}") from None
                is_client_error = 400 <= status < 500 and status not in RETRYABLE_STATUS_CODES
                is_rejected = is_client_error or isinstance(cause, PermissionError)
                if is_rejected or not retry_delays:
                    # The message can contain a proxy's URL, whose password must not be logged.
                    reason = re.sub(r"://[^/@\s]*@", "://", str(cause))
                    reason = shorten(f"{type(cause).__name__}: {reason}", MAX_ERROR_REASON_LENGTH)
                    reason += format_unsent_credentials_hint(url) if is_rejected else ""
                    error_class = RequestRejectedError if is_rejected else TrajdistError
                    raise error_class(f"cannot read {url}: {reason}") from None
            time.sleep(retry_delays.pop(0))

    def _get_filesystem(self) -> Any:
        """Return the fsspec file system for `location`.

        It is not stored on `self`, because loader workers fork and fsspec caches one per process.
        """
        protocol = self.location.partition("://")[0] if self.is_remote else "file"
        options = build_filesystem_options(protocol, self.location)
        try:
            return fsspec.filesystem(protocol, **options)
        except (ImportError, ValueError) as error:
            raise TrajdistError(f"cannot open {self.location}: {error}") from None
