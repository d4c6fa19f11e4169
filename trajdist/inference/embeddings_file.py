"""The Parquet file of `predict --embeddings`, with the columns `image` and `embedding`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from trajdist.utils.files import write_atomically

COLUMN_NAMES = ["image", "embedding"]
METADATA_KEY = b"trajdist"
METADATA_VALUE = b"embeddings"
ROW_GROUP_SIZE = 16_384


def write_embeddings(
    path: Path, image_names: Sequence[str], embedding_batches: Sequence[NDArray[np.float32]]
) -> None:
    """Write one row for each image atomically, so that only the owner can read the file.

    Args:
        path: The output file.
        image_names: The values of the `image` column.
        embedding_batches: Arrays [batch size, dim] that together have one row for each image. They
            are written as fixed-size lists of float32.
    """
    embeddings = pa.chunked_array(
        pa.FixedSizeListArray.from_arrays(batch.ravel(), batch.shape[1])
        for batch in embedding_batches
    )
    columns = [pa.array(image_names, pa.string()), embeddings]
    table = pa.table(columns, names=COLUMN_NAMES, metadata={METADATA_KEY: METADATA_VALUE})
    with write_atomically(path, private=True) as temporary_path:
        # Dictionary encoding only costs time, since names and floats rarely repeat.
        pq.write_table(table, temporary_path, ROW_GROUP_SIZE, use_dictionary=False)


def is_embeddings_file(path: Path) -> bool:
    """Return whether `write_embeddings` wrote `path`, and no column has been added since."""
    try:
        schema = pq.read_schema(path)
    except (OSError, pa.ArrowException):
        return False
    has_marker = (schema.metadata or {}).get(METADATA_KEY) == METADATA_VALUE
    return bool(has_marker and schema.names == COLUMN_NAMES)
