"""The directory beside a page that holds its figures and tables as separate files."""

import json
from contextlib import suppress
from pathlib import Path

from trajdist.errors import TrajdistError
from trajdist.utils.files import check_output_path, compute_sha256, write_text

ATTACHMENT_SUFFIXES = (".csv", ".svg")


class AttachmentDirectory:
    """The directory `NAME-files` of the page `NAME.html`.

    A hidden file lists the digests of the generated files, which distinguishes them from files that
    a user has added or edited.
    """

    def __init__(self, page_path: Path) -> None:
        self.path = page_path.with_name(f"{page_path.stem}-files")
        self.digests_path = self.path / ".digests.json"

    def check_files(self, overwrite: bool) -> None:
        """Raise `TrajdistError` if `write_files` could replace a file that it did not write."""
        if self.path.exists() and not self.path.is_dir():
            raise TrajdistError(
                f"cannot write {self.path}: the path exists, and is not a directory"
            )
        generated_paths = self._list_generated_paths()
        for path in self.path.glob("[!.]*"):
            if path.suffix in ATTACHMENT_SUFFIXES:
                check_output_path(path, generated_paths.__contains__, overwrite=overwrite)

    def write_files(self, texts_by_name: dict[str, str]) -> None:
        """Replace the generated files with `texts_by_name`."""
        self.remove_files()
        digests = {name: compute_sha256(text.encode()) for name, text in texts_by_name.items()}
        write_text(self.digests_path, json.dumps(digests))
        for name, text in texts_by_name.items():
            write_text(self.path / name, text)

    def remove_files(self) -> None:
        """Remove the generated files that are unchanged, and the directory if it is then empty."""
        for path in self._list_generated_paths():
            path.unlink()
        with suppress(OSError):  # there is no directory, or it has a user's files
            self.digests_path.unlink()
            self.path.rmdir()

    def _list_generated_paths(self) -> set[Path]:
        try:
            digests = json.loads(self.digests_path.read_bytes())
        except (OSError, ValueError):
            return set()
        return {
            path
            for path in self.path.iterdir()
            if path.name in digests
            and path.is_file()
            and compute_sha256(path) == digests[path.name]
        }
