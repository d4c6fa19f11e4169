"""Find re-encoded copies of an image within one cohort, so that they stay in one split."""

import numpy as np
import pandas as pd

from trajdist.imaging.near_duplicates import (
    MIN_IMAGE_SIZE,
    SIGNATURE_BYTES,
    Signatures,
    compute_max_distance,
    group_near_duplicates,
)
from trajdist.ingest.manifest.parser import Manifest
from trajdist.ingest.manifest.split_column import reject_split_leakage
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.text import Cells

MAX_IMAGE_COUNT = 1_000_000  # the search time is quadratic in the number of images


def stack_signatures(signatures: Cells, row_indices: "pd.Index[int]") -> Signatures:
    """Stack `signatures` into uint8 `[len(row_indices), SIGNATURE_BYTES]`, zero for absent rows."""
    cells = (
        cell if isinstance(cell, bytes) else bytes(SIGNATURE_BYTES)
        for cell in signatures.reindex(row_indices)
    )
    return np.frombuffer(b"".join(cells), np.uint8).reshape(-1, SIGNATURE_BYTES)


def compute_duplicate_group_ids(
    manifest: Manifest, options: PackOptions, checksums: Cells, signatures: Cells, image_size: int
) -> Cells:
    """Return `checksums`, with one value for all copies of an image.

    Copies that the manifest's own split separates are reported as invalid rows.

    With more than `MAX_IMAGE_COUNT` images, or an `image_size` below `MIN_IMAGE_SIZE`, this adds a
    note to the report and returns `checksums` unchanged.

    Args:
        manifest: The rows' names and any given split.
        options: The search runs only with `options.detect_copies`, and not for --test 1.
        checksums: The checksum of each row that has an image or a history.
        signatures: The signature, as bytes, of each row that has an image.
        image_size: The side length of the stored images, in pixels.
    """
    if not options.detect_copies or options.is_all_test or signatures.empty:
        return checksums
    if len(signatures) > MAX_IMAGE_COUNT or image_size < MIN_IMAGE_SIZE:
        manifest.table.report.notes.append(
            "The splits were not checked for re-encoded copies, which needs at most "
            f"{MAX_IMAGE_COUNT:,} images of at least {MIN_IMAGE_SIZE} px."
        )
        return checksums
    representative_indices = group_near_duplicates(
        stack_signatures(signatures, checksums.index), compute_max_distance(image_size)
    )
    # Rows without a signature are linked by their checksums alone, which this preserves.
    group_ids = pd.Series(checksums.to_numpy()[representative_indices], checksums.index)
    description = "images with re-encoded copies (--no-detect-copies, if they are distinct images)"
    reject_split_leakage(
        manifest.table, group_ids, manifest.identifiers["image"], manifest.split, description
    )
    return group_ids
