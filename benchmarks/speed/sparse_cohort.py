"""A cohort with a complete index and sparse files as shards, so that every image is black."""

from pathlib import Path

import numpy as np

from trajdist.cohort.format import (
    HEADER_FILE,
    IMAGES_FILE,
    PATIENTS_FILE,
    CohortHeader,
    ShardInfo,
    compute_checksum,
)
from trajdist.ingest.writer import write_columns
from trajdist.utils.files import compute_sha256

IMAGE_SIZE = 224
FINDING_COUNT = 14
IMAGES_PER_SHARD = 5000
TAR_MEMBER_BYTES = IMAGE_SIZE**2 + 1024


def write_sparse_cohort(directory: Path, visit_counts: np.ndarray) -> None:
    """Write a multilabel cohort into `directory`, with one patient per item of `visit_counts`."""
    rng = np.random.default_rng(0)
    visit_counts = visit_counts.astype(np.int32)
    patient_indices = np.repeat(np.arange(len(visit_counts), dtype=np.int32), visit_counts)
    row_count = len(patient_indices)
    row_indices = np.arange(row_count)
    first_rows = visit_counts.cumsum() - visit_counts
    visit_indices = (row_indices - first_rows[patient_indices]).astype(np.int32)
    shard_indices = first_rows // IMAGES_PER_SHARD
    member_indices = row_indices - shard_indices[patient_indices] * IMAGES_PER_SHARD
    image_columns = {
        "patient": patient_indices,
        "series": patient_indices,
        "visit": visit_indices,
        "time": visit_indices.astype(float),
        "label": (rng.random((row_count, FINDING_COUNT), np.float32) < 0.1).astype(np.float32),
        "checksum": np.full(row_count, compute_checksum(bytes(IMAGE_SIZE**2))),
        "offset": member_indices * TAR_MEMBER_BYTES,
        "channels": np.ones(row_count, np.int8),
    }
    split_indices = np.digitize(np.linspace(0, 1, len(visit_counts)), [0.7, 0.85]).astype(np.int8)
    patient_columns = {
        "images": visit_counts,
        "labelled": visit_counts,
        "trajectories": np.minimum(visit_counts - 1, 1),
        "split": split_indices,
        "fold": np.zeros_like(split_indices),
        "shard": shard_indices.astype(np.int32),
    }
    write_columns(directory / IMAGES_FILE, image_columns)
    write_columns(directory / PATIENTS_FILE, patient_columns)

    shard_bytes = (IMAGES_PER_SHARD + int(visit_counts.max())) * TAR_MEMBER_BYTES
    shards = [
        ShardInfo(name=f"{index}.tar", size=shard_bytes, sha256="")
        for index in range(shard_indices[-1] + 1)
    ]
    for shard in shards:
        with (directory / shard.name).open("wb") as file:
            file.truncate(shard_bytes)
    header = CohortHeader(
        task="multilabel",
        classes=list(map(str, range(FINDING_COUNT))),
        finding=None,
        label_scope="visit",
        times_are_days=False,
        folds=5,
        content="",
        size=IMAGE_SIZE,
        channels=1,
        shards=shards,
        tables={name: compute_sha256(directory / name) for name in (IMAGES_FILE, PATIENTS_FILE)},
    )
    (directory / HEADER_FILE).write_text(header.model_dump_json())
