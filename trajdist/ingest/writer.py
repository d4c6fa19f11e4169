"""Write a cohort's WebDataset shards and its index."""

import hashlib
import io
import json
import math
import tarfile
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import yaml
from numpy.typing import NDArray

from trajdist.cohort import format as cohort_format
from trajdist.cohort.format import SPLITS, format_image_field, format_patient_key
from trajdist.cohort.index import CohortIndex, ColumnArrays, IntArray
from trajdist.imaging.near_duplicates import Signatures
from trajdist.ingest.index_builder import IndexData
from trajdist.ingest.manifest.parser import Manifest
from trajdist.ingest.options import PackOptions
from trajdist.ingest.row_flow import compute_row_flow
from trajdist.utils.files import compute_sha256, write_atomically, write_csv, write_text
from trajdist.utils.parallel import map_with_prefetch
from trajdist.utils.permissions import remove_world_access

SHARD_HASH_CONCURRENCY = 4


class ShardLayout(NamedTuple):
    """Where each image is stored in the shards."""

    image_size: int
    shard_names: list[str]
    shard_indices: IntArray  # one per patient
    pixel_offsets: IntArray  # one per row: the byte offset of the pixels within the shard
    channel_counts: IntArray
    feature_width: int | None = None


class PixelDigests(NamedTuple):
    """Values computed from the pixels, with one entry for each row of the index."""

    checksums: IntArray
    signatures: Signatures
    depends_on_mapping: bool = False  # whether the depth mapping affects any image
    is_generic: NDArray[np.bool_] | None = None  # see `Cohort.get_split_checksums`


def write_index(
    output_directory: Path,
    manifest: Manifest,
    options: PackOptions,
    index_data: IndexData,
    shard_layout: ShardLayout,
    digests: PixelDigests,
    image_names: list[str] | None = None,
) -> None:
    """Write the index tables, the identifiers and the header of a cohort whose shards exist.

    The header is written last, so a cohort that has a header is complete.

    The signatures, the --keep columns and the skipped rows are also written, if there are any.
    Files that can identify a patient are not world-readable. `image_names`, with one name for each
    row of the index, replaces the manifest's.
    """
    image_columns = index_data.image_columns | {"checksum": digests.checksums}
    del image_columns["channels"]
    content_hash = _compute_content_hash(image_columns | index_data.patient_columns)
    image_columns |= {
        "offset": shard_layout.pixel_offsets,
        "channels": shard_layout.channel_counts.astype(np.int8),
    }
    if digests.is_generic is not None and digests.is_generic.any():
        image_columns["generic"] = digests.is_generic.astype(np.int8)
    write_columns(output_directory / cohort_format.IMAGES_FILE, image_columns)
    shard_indices = shard_layout.shard_indices.astype(np.int32)
    patient_columns = index_data.patient_columns | {"shard": shard_indices}
    write_columns(output_directory / cohort_format.PATIENTS_FILE, patient_columns)
    array_file_names = [cohort_format.IMAGES_FILE, cohort_format.PATIENTS_FILE]
    detect_copies = options.detect_copies and not shard_layout.feature_width
    if detect_copies and shard_layout.channel_counts.any():
        write_columns(
            output_directory / cohort_format.SIGNATURES_FILE, {"signature": digests.signatures}
        )
        array_file_names.append(cohort_format.SIGNATURES_FILE)
    identifiers, issuers = manifest.identifiers, manifest.table.patient_id_issuers
    if issuers is not None and (issuers != "").any():
        identifiers = identifiers.assign(**{cohort_format.ISSUER_COLUMN: issuers})
    text_tables = {
        cohort_format.IDENTIFIERS_FILE: identifiers,
        cohort_format.KEPT_COLUMNS_FILE: manifest.metadata_columns,
    }
    text_tables = {name: table for name, table in text_tables.items() if len(table.columns)}
    for name, table in text_tables.items():
        sorted_table = table.loc[index_data.row_indices].astype("string")
        if image_names and name == cohort_format.IDENTIFIERS_FILE:
            sorted_table["image"] = pd.array(image_names, "string")
        with write_atomically(output_directory / name, private=True) as temporary_path:
            sorted_table.to_parquet(temporary_path, index=False)
    if len(skipped_rows := manifest.table.report.get_skipped_rows()):
        skipped_rows_path = output_directory / cohort_format.SKIPPED_ROWS_FILE
        write_csv(skipped_rows_path, skipped_rows)
    if options.recorded_arguments is not None:  # a --where rule or a path can name a patient
        text = yaml.safe_dump(dict(options.recorded_arguments), allow_unicode=True)
        write_text(output_directory / cohort_format.OPTIONS_FILE, text, private=True)

    def describe_shard(name: str) -> cohort_format.ShardInfo:
        path = output_directory / name
        return cohort_format.ShardInfo(
            name=name, size=path.stat().st_size, sha256=compute_sha256(path)
        )

    shards = map_with_prefetch(describe_shard, shard_layout.shard_names, SHARD_HASH_CONCURRENCY)
    file_names = [*array_file_names, *text_tables]
    header = cohort_format.CohortHeader(
        **index_data.schema.model_dump(),
        size=shard_layout.image_size,
        channels=shard_layout.channel_counts.max(),
        content=content_hash,
        shards=list(shards),
        tables={name: compute_sha256(output_directory / name) for name in file_names},
        depth_mapping=options.depth_mapping,
        depends_on_mapping=digests.depends_on_mapping,
        patient_namespace=options.patient_namespace,
        detect_copies=detect_copies,
        feature_width=shard_layout.feature_width,
        preprocessing=options.preprocessing,
        row_flow=compute_row_flow(manifest.table, index_data.row_indices, options.preprocessing),
        format_version=1 if options.preprocessing.is_default else 2,
    )
    write_text(output_directory / cohort_format.HEADER_FILE, header.model_dump_json(indent=2))
    if header.inputs:  # values and categories can identify a patient, but training needs them
        for name in (cohort_format.IMAGES_FILE, cohort_format.HEADER_FILE):
            remove_world_access(output_directory / name)


def _compute_content_hash(columns: Mapping[str, NDArray[Any]]) -> str:
    """Return the SHA-256 hex digest of the values of `columns`, in order, without their names."""
    digest = hashlib.sha256()
    for column in columns.values():
        if column.dtype.kind == "f":  # canonicalize the bit patterns of NaN and -0.0
            column = np.where(np.isnan(column), np.nan, column + 0)
        digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()


def write_columns(path: Path, columns: ColumnArrays) -> None:
    """Write `columns` as one uncompressed Arrow record batch, which readers can memory-map."""
    batch = pa.record_batch(
        {
            name: pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])
            if column.ndim == 2
            else column
            for name, column in columns.items()
        }
    )
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("wb") as file,
        pa.ipc.new_file(file, batch.schema) as writer,
    ):
        writer.write_batch(batch)


def write_shards(
    output_directory: Path,
    index: CohortIndex,
    pixels: Iterator[bytes],
    image_size: int,
    images_per_shard: int,
    feature_width: int | None = None,
    vector_counts: IntArray | None = None,
) -> ShardLayout:
    """Write WebDataset shards with one sample per patient, and return each image's location.

    Args:
        output_directory: The cohort directory, in which `shards/` is created.
        index: The rows to write.
        pixels: The uint8 `[channels, image_size, image_size]` data of each image, in index order.
        image_size: The side length of the images, in pixels.
        images_per_shard: The target shard size. A shard contains one split and whole patients.
        feature_width: If set, `pixels` yields float32 vectors of this length instead of images.
        vector_counts: With `feature_width`, the number of vectors in the matrix that starts at each
            row, or 0 if the row continues a matrix.
    """
    (output_directory / "shards").mkdir(parents=True)
    first_rows = index.patient_row_offsets[:-1]
    split_first_rows = first_rows[np.searchsorted(index.split_indices, index.split_indices)]
    shard_numbers = (first_rows - split_first_rows) // images_per_shard
    is_boundary = np.diff(shard_numbers) | np.diff(index.split_indices)
    patient_groups = np.split(np.arange(len(first_rows)), np.flatnonzero(is_boundary) + 1)
    shard_names, shard_counts = [], Counter[str]()
    offsets, channel_counts = np.zeros((2, len(index.patient_indices)), dtype=np.int64)
    sample_counts = index.channel_counts * (1 if vector_counts is None else vector_counts)
    for patients in patient_groups:
        split = SPLITS[index.split_indices[patients[0]]]
        shard_names.append(f"shards/{split}-{shard_counts[split]:06d}.tar")
        shard_counts[split] += 1
        shard_path = output_directory / shard_names[-1]
        with tarfile.open(shard_path, "w", format=tarfile.USTAR_FORMAT) as tar:
            for patient in patients.tolist():
                key = format_patient_key(patient)
                rows = range(*index.patient_row_offsets[patient : patient + 2])
                image_rows = (
                    rows[0] + np.flatnonzero(sample_counts[rows.start : rows.stop])
                ).tolist()
                records = _build_image_records(index, rows, image_rows)
                _add_tar_member(tar, f"{key}.json", json.dumps({"images": records}).encode())
                for row in image_rows:
                    count = int(sample_counts[row])
                    data = b"".join(islice(pixels, count))
                    channel_count = 1 if feature_width else len(data) // image_size**2
                    shape = (
                        (count, feature_width)
                        if feature_width
                        else (channel_count, image_size, image_size)
                    )
                    member_name = f"{key}.{format_image_field(row - rows[0])}"
                    end_offset = _add_tar_member(tar, member_name, _format_npy_header(shape) + data)
                    offsets[row : row + count] = range(
                        end_offset - len(data), end_offset, len(data) // count
                    )
                    channel_counts[row : row + count] = channel_count
        remove_world_access(shard_path)
    shard_indices = np.repeat(np.arange(len(patient_groups)), list(map(len, patient_groups)))
    return ShardLayout(
        image_size, shard_names, shard_indices, offsets, channel_counts, feature_width
    )


@lru_cache
def _format_npy_header(shape: tuple[int, ...]) -> bytes:
    """Return the .npy header of a float32 matrix of features, or of a uint8 image."""
    fields = {"descr": "<f4" if len(shape) == 2 else "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), fields)
    return buffer.getvalue()


def _add_tar_member(tar: tarfile.TarFile, member_name: str, data: bytes) -> int:
    """Append `data` to `tar`, and return the byte offset at which the data ends.

    The member's timestamp and owner stay zero, so that the archive is reproducible.
    """
    member = tarfile.TarInfo(member_name)
    member.size, data_offset = len(data), tar.offset + tarfile.BLOCKSIZE
    tar.addfile(member, io.BytesIO(data))
    return data_offset + len(data)


def _build_image_records(
    index: CohortIndex, rows: range, image_rows: list[int]
) -> list[dict[str, Any]]:
    """Build the JSON record of each of `image_rows`. `rows` are all rows of the patient."""
    records = []
    for row in image_rows:
        labels = [
            int(value) if value.is_integer() else _to_finite_or_none(value)
            for value in index.labels[row].tolist()
        ]
        labels_by_finding = dict(zip(index.target.classes, labels, strict=False))
        record = {
            "field": format_image_field(row - rows[0]),
            "series": int(index.series_indices[row] - index.series_indices[rows[0]]),
            "time": _to_finite_or_none(index.times[row]),
            "label": labels_by_finding if index.target.is_multilabel else labels[0],
        }
        if index.slice_positions is not None:
            record["position"] = float(index.slice_positions[row])
        if index.time_to_event is not None:
            # An unknown time becomes 0, so that the image does not count as before the event.
            time_to_event = np.nan_to_num(index.time_to_event[row], posinf=np.inf)
            record["time_to_event"] = _to_finite_or_none(time_to_event)
        records.append(record)
    return records


def _to_finite_or_none(number: float) -> float | None:
    return float(number) if math.isfinite(number) else None
