"""The `index` command: write an index next to WebDataset shards that the user wrote."""

import io
import json
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trajdist.cohort.format import (
    HEADER_FILE,
    IDENTIFIERS_FILE,
    IMAGES_FILE,
    PATIENTS_FILE,
    SIGNATURES_FILE,
    compute_checksum,
)
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.imaging.near_duplicates import compute_signature
from trajdist.ingest.copies import compute_duplicate_group_ids, stack_signatures
from trajdist.ingest.diagnostics import ValidationReport
from trajdist.ingest.image_identity import reject_conflicting_duplicates
from trajdist.ingest.image_paths import walk_files
from trajdist.ingest.index_builder import build_index_data
from trajdist.ingest.manifest.parser import read_manifest
from trajdist.ingest.manifest.split_column import reject_split_leakage
from trajdist.ingest.options import PackOptions
from trajdist.ingest.tables.reader import RawTable
from trajdist.ingest.tables.table import Table
from trajdist.ingest.writer import PixelDigests, ShardLayout, write_index
from trajdist.utils.parallel import open_process_pool
from trajdist.utils.progress import track_progress

ImageRecord = dict[str, Any]

SPLIT_NAME_PATTERN = re.compile(
    r"(?<![a-z])(train(?:ing)?|val(?:id|idate|idation)?|test(?:ing)?)(?:set)?(?![a-z])"
)
IDENTIFIER_COLUMNS = ["patient", "series", "time", "image"]
FINDING_COLUMN_PREFIX = "label "  # distinguishes finding columns from the other record fields


def index_shards(directory: Path, options: PackOptions, overwrite: bool = False) -> Cohort:
    """Make `directory` a cohort by writing an index for its shards, which are not modified.

    Args:
        directory: Contains uncompressed tar files in the layout of docs/formats.md.
        options: How to parse the labels and times, and how to assign the splits.
        overwrite: Whether to replace unrelated files that have the name of an index file.

    Raises:
        TrajdistError: If `directory` already has an index, or a shard or sample is invalid.
    """
    options.validate_options("index")
    if (directory / HEADER_FILE).exists():
        raise TrajdistError(
            f"{directory} already has an index. To rebuild it, remove {HEADER_FILE}."
        )
    if not overwrite:
        raise_if_errors(
            f"cannot index {directory}",
            (
                f"{name} exists, and `index` did not write it. Move it, or add --overwrite."
                for name in (IMAGES_FILE, PATIENTS_FILE, SIGNATURES_FILE, IDENTIFIERS_FILE)
                if (directory / name).exists() and not _is_index_output(directory / name)
            ),
        )
    shard_names = [
        name for name in walk_files(directory) if ".tar" in name or name.endswith(".tgz")
    ]
    if not shard_names:
        raise TrajdistError(f"{directory} contains no .tar file")
    if not os.access(directory, os.W_OK):
        raise TrajdistError(f"{directory} is not writable, so its index cannot be written there")
    with open_process_pool() as process_pool:
        jobs = [(directory, name) for name in shard_names]
        scans = list(
            track_progress("shard", process_pool.map_items(_scan_shard, jobs, 1), len(jobs))
        )
    raise_if_errors(f"cannot index {directory}", [error for _, errors in scans for error in errors])
    images = pd.DataFrame([record for records, _ in scans for record in records], dtype=object)
    if images.empty:
        raise TrajdistError(f"the shards in {directory} contain no image")

    table, options = _build_table(directory, images, options)
    manifest = read_manifest(table, options)
    spans_shards = images.groupby("patient")["shard"].transform("nunique") > 1
    table.reject_rows(images["patient"][spans_shards], "this key is in several shards")
    image_size = images["image_size"].mode()[0]
    other_sizes = images["image_size"][images["image_size"] != image_size]
    table.reject_rows(
        other_sizes.map(str), f"most images are {image_size} px, but these have another size"
    )
    checksums = images["checksum"].astype("int64")
    reject_split_leakage(table, checksums, images["image"], manifest.split, "identical images")
    reject_conflicting_duplicates(manifest, checksums)
    table.report.raise_if_errors()
    group_ids = compute_duplicate_group_ids(
        manifest, options, checksums, images["signature"], image_size
    )
    table.report.raise_if_errors()

    index_data = build_index_data(manifest, options, images["image"], checksums, group_ids)
    images = images.loc[index_data.row_indices]
    shard_indices, used_shard_names = pd.factorize(
        images.drop_duplicates("patient")["shard"], sort=True
    )
    offsets = images["offset"].to_numpy(np.int64)
    channel_counts = images["channels"].to_numpy(np.int64)
    layout = ShardLayout(image_size, list(used_shard_names), shard_indices, offsets, channel_counts)
    digests = PixelDigests(
        images["checksum"].to_numpy(np.int64), stack_signatures(images["signature"], images.index)
    )
    write_index(directory, manifest, options, index_data, layout, digests)
    table.report.log_summary()
    return Cohort(directory)


def _is_index_output(path: Path) -> bool:
    """Return whether `path` has the columns that `index` writes to a file of that name.

    An identifiers file from `pack` gives False: it is the only record of the source image names, so
    it must not be overwritten.
    """
    try:
        if path.name == IDENTIFIERS_FILE:
            identifiers = pd.read_parquet(path)
            return list(identifiers.columns) == IDENTIFIER_COLUMNS and bool(
                identifiers["image"].str.endswith("npy").all()
            )
        with pa.ipc.open_file(path) as reader:
            columns = set(reader.schema.names)
    except (AttributeError, OSError, ValueError):
        return False
    expected_columns = {
        IMAGES_FILE: {"visit", "offset", "checksum"},
        PATIENTS_FILE: {"labelled", "fold", "shard"},
        SIGNATURES_FILE: {"signature"},
    }
    return expected_columns[path.name] <= columns


def _build_table(
    directory: Path, image_records: pd.DataFrame, options: PackOptions
) -> tuple[Table, PackOptions]:
    """Convert `image_records` to a table, and return it with options that name its columns."""
    findings = {
        name: name.removeprefix(FINDING_COLUMN_PREFIX)
        for name in image_records.columns
        if name.startswith(FINDING_COLUMN_PREFIX)
    }
    optional_columns = [name for name in ("split", "time_to_event") if name in image_records]
    has_classes = "label" in image_records and image_records["label"].notna().any()
    if has_classes and findings:
        raise TrajdistError(f"the labels in {directory} are partly classes and partly findings")
    cells = image_records.reindex(
        columns=[*IDENTIFIER_COLUMNS, *["label"] * int(has_classes), *optional_columns, *findings]
    )
    header = [findings.get(name, name) for name in cells.columns]
    raw_table = RawTable(
        str(directory),
        header,
        cells.set_axis(range(len(header)), axis=1),
        row_locations=image_records["shard"] + " " + image_records["image"],
    )
    table = Table(raw_table, ValidationReport(str(directory)))
    event_columns = ["time_to_event"] if "time_to_event" in image_records else []
    return table, replace(
        options, series="series", label=[*findings.values()], event_offset=event_columns
    )


def _scan_shard(job: tuple[Path, str]) -> tuple[list[ImageRecord], list[str]]:
    """Return a record for each image in the shard `(directory, name)`, and any error messages.

    A split name in the shard's path becomes the `split` of samples that do not specify one.
    """
    directory, shard_name = job
    path = Path(shard_name.lower())
    split_matches = SPLIT_NAME_PATTERN.findall(path.name) or filter(
        SPLIT_NAME_PATTERN.fullmatch, path.parts
    )
    split_names = sorted(set(split_matches))
    split_field = {"split": " or ".join(split_names)} if split_names else {}
    records, errors = [], []
    try:
        for key, members in _read_samples(directory / shard_name).items():
            try:
                records += [
                    split_field | {"shard": shard_name} | record
                    for record in _iterate_image_records(key, members)
                ]
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                reason = f"the field {error} is missing" if isinstance(error, KeyError) else error
                errors.append(f"{shard_name}, sample {key}: {reason}")
    except tarfile.TarError as error:
        errors.append(f"{shard_name} is not a complete, uncompressed tar file: {error}")
    return records, errors


def _read_samples(shard_path: Path) -> dict[str, dict[str, Any]]:
    """Read a shard's members by sample key and field name.

    The value is the raw bytes for `json`, the array metadata for `.npy` fields, and otherwise None.
    """
    samples: dict[str, dict[str, Any]] = defaultdict(dict)
    with tarfile.open(shard_path, "r:") as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            parent, separator, base_name = member.name.rpartition("/")
            stem, _, field = base_name.partition(".")  # as WebDataset splits it
            sample, file = samples[parent + separator + stem], tar.extractfile(member)
            if field in sample or not file:
                raise tarfile.TarError(f"{member.name} occurs twice")
            sample[field] = file.read() if field == "json" else None
            if field.endswith("npy"):
                sample[field] = _parse_array_metadata(file.read(), member.offset_data)
        # `tarfile` raises no error for an archive that is truncated between two members.
        if tar.offset + tarfile.BLOCKSIZE > shard_path.stat().st_size:
            raise tarfile.TarError("the archive is truncated")
    return samples


def _parse_array_metadata(npy_bytes: bytes, member_offset: int) -> ImageRecord | None:
    """Return the metadata of a `.npy` image, or None unless it is a square C-order uint8 image.

    The keys are `image_size`, `channels` (1 or 3), `checksum`, `signature` and `offset`, which is
    the byte offset of the pixels in the shard. `member_offset` is that of `npy_bytes`.
    """
    try:
        pixels = np.load(io.BytesIO(npy_bytes), allow_pickle=False)
    except (EOFError, ValueError):
        return None
    image_size = pixels.shape[-1] if pixels.ndim else 0
    valid_shapes = [
        (image_size, image_size),
        (1, image_size, image_size),
        (3, image_size, image_size),
    ]
    if (
        pixels.dtype != np.uint8
        or pixels.shape not in valid_shapes
        or not pixels.flags.c_contiguous
    ):
        return None
    if not image_size:
        return None
    return {
        "image_size": image_size,
        "channels": pixels.size // image_size**2,
        "offset": member_offset + len(npy_bytes) - pixels.nbytes,
        "checksum": compute_checksum(pixels.data),
        "signature": compute_signature(pixels.reshape(-1, image_size, image_size)).tobytes(),
    }


def _iterate_image_records(sample_key: str, members: dict[str, Any]) -> Iterator[ImageRecord]:
    """Yield a record for each image that the sample's `json` member lists.

    A record has the image's identifiers and array metadata, and any time, labels, time to event and
    split. A missing field raises `KeyError`, and an invalid or unlisted array `ValueError`.
    """
    metadata = json.loads(members["json"])
    if not (listed_fields := {image["field"] for image in metadata["images"]}):
        raise ValueError("the json member lists no image")
    if unlisted_fields := [
        field for field in members if field.endswith("npy") and field not in listed_fields
    ]:
        raise ValueError(f"the json member does not list {unlisted_fields[0]}")
    for image in metadata["images"]:
        if not isinstance(array_metadata := members[image["field"]], dict):
            raise ValueError(
                f"{image['field']} is not a .npy array of uint8 in C order, of shape "
                "[1 or 3, size, size]. For image files, use `trajdist pack`."
            )
        record = {name: image[name] for name in ("time", "label", "time_to_event") if name in image}
        if isinstance(record.get("label"), dict):
            record |= {
                FINDING_COLUMN_PREFIX + name: value for name, value in record.pop("label").items()
            }
        identifiers = {
            "patient": sample_key,
            "series": image.get("series", 0),
            "image": f"{sample_key}.{image['field']}",
        }
        split_field = {"split": metadata["split"]} if "split" in metadata else {}
        yield record | identifiers | array_metadata | split_field
