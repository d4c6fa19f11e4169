"""Read a directory of image files as a table with a `path` column."""

from pathlib import Path

import pandas as pd

from trajdist.errors import TrajdistError
from trajdist.imaging.images import is_dicom
from trajdist.ingest.diagnostics import ValidationReport
from trajdist.ingest.image_paths import (
    NON_DICOM_SUFFIXES,
    find_hidden_entries,
    get_input_suffixes,
    walk_files,
)
from trajdist.ingest.options import PATH_COLUMN, PackOptions
from trajdist.ingest.tables.reader import RawTable
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import normalize_column_name

NON_IMAGE_CAUSE = "hidden, or not an image"


def has_dicom_files(directory: Path) -> bool:
    """Return whether any file under `directory`, without another format's extension, is DICOM."""
    names = (
        name for name in walk_files(directory) if not name.lower().endswith(NON_DICOM_SUFFIXES)
    )
    return any(is_dicom(directory / name) for name in names if (directory / name).is_file())


def read_image_directory(directory: Path, options: PackOptions) -> Table:
    """Build a table with one row per image, and exclude all other files.

    Both `PATH_COLUMN` and the --image column contain the path relative to `directory`.

    Raises:
        TrajdistError: If `directory` contains no image.
    """
    names, hidden_names = list(walk_files(directory)), sorted(find_hidden_entries(directory))
    paths = pd.Series(names + hidden_names, dtype=object)
    suffixes = get_input_suffixes(options.preprocessing)
    is_hidden = paths.index >= len(names)
    is_image = paths.str.lower().str.endswith(suffixes).astype(bool) & ~is_hidden
    if not is_image.any():
        raise TrajdistError(
            f"{directory} contains no DICOM image and no {', '.join(suffixes)} file. Volumes "
            "require --volume, and files of features require --features."
        )
    header = list(
        {normalize_column_name(name): name for name in (options.image, PATH_COLUMN)}.values()
    )
    cells = pd.DataFrame(dict.fromkeys(range(len(header)), paths))
    raw_table = RawTable(str(directory), header, cells, row_locations=paths)
    table = Table(raw_table, ValidationReport(str(directory)))
    table.exclude_rows(paths[is_hidden], "a hidden file or directory", NON_IMAGE_CAUSE)
    table.exclude_rows(paths[~is_image & ~is_hidden], "not an image file", NON_IMAGE_CAUSE)
    table.unfiltered_row_indices = table.row_indices
    return table
