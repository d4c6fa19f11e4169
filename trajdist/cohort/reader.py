"""A packed cohort: WebDataset shards, and the index that locates every image in them."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from trajdist.cohort import format as stored
from trajdist.cohort.format import CohortHeader, ShardInfo
from trajdist.cohort.index import CohortIndex, ColumnArrays, IntArray
from trajdist.cohort.storage import CohortStore, MissingFileError
from trajdist.cohort.target import TargetSpec
from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.imaging.depth import Pixels
from trajdist.imaging.near_duplicates import SIGNATURE_BYTES, Signatures, compute_signature
from trajdist.utils.files import check_format_version, compute_sha256
from trajdist.utils.logging import get_logger
from trajdist.utils.parallel import map_with_prefetch

logger = get_logger(__name__)

# Adjacent images are separated by padding and by tar and NumPy headers. Reading those bytes is
# cheaper than making another request.
MAX_COALESCED_GAP_BYTES = 4096
# Training reads a sample of a slide's vectors, which would otherwise take thousands of requests.
MAX_COALESCED_FEATURE_GAP_BYTES = 65_536
CONCURRENT_SIZE_REQUESTS = 32
CONCURRENT_SHARD_HASHES = 2
CONCURRENT_PATIENT_READS = 16


class Cohort(CohortIndex):
    """A packed cohort, which reads its index when opened and its images on demand.

    Args:
        location: The directory or URL that `trajdist pack` wrote.

    Attributes:
        feature_widths: The backbones' widths, in a subclass that reads features instead of pixels.
        sample_dtype: The dtype of the arrays that `read_images` returns.
        is_for_study: Whether a study opened the cohort. A study checks overlap once for all its
            runs, and keeps no model.

    Raises:
        TrajdistError: If `location` is not a cohort, or its index is corrupt.
    """

    feature_widths: tuple[int, ...] | None = None
    sample_dtype: type[np.generic] = np.uint8
    is_for_study = False

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self.store = self.shard_store = CohortStore(os.fspath(location))
        self.location = self.store.location
        self.header = self._read_header()
        image_columns = self._read_columns(stored.IMAGES_FILE)
        patient_columns = self._read_columns(stored.PATIENTS_FILE)
        if self.header.feature_width:
            self.sample_dtype = np.float32
        super().__init__(self.header, image_columns, patient_columns)
        self.byte_offsets: IntArray = image_columns["offset"]
        self.checksums: IntArray = image_columns["checksum"]
        self._generic_flags = image_columns.get("generic")
        self.shard_indices: IntArray = patient_columns["shard"]

    def __fspath__(self) -> str:
        """Return the cohort's directory or URL, so that a cohort is accepted as a path."""
        return self.location

    def __repr__(self) -> str:
        width = self.header.feature_width
        sample_size = f"{width} features" if width else f"{self.header.size} px"
        return (
            f"<{type(self).__name__} {self.location!r}: {self.target.task}, "
            f"{len(self.split_indices)} patients, {len(self.patient_indices)} rows, "
            f"{sample_size}>"
        )

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pixels, labels, times and splits, which is independent of the location."""
        header = self.header
        stored_target = TargetSpec(header.task, header.classes, header.finding)
        hashed_fields = [header.content, stored_target, header.label_scope]
        return compute_sha256(json.dumps(hashed_fields).encode())

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one row in a batch: [channels, size, size], with the most channels.

        For precomputed features, it is [feature_width].
        """
        if self.header.feature_width:
            return (self.header.feature_width,)
        return max(self.header.channels, 1), self.header.size, self.header.size

    def get_split_checksums(self, *splits: str) -> IntArray:
        """Return the content checksums of the rows in `splits`, omitting rows that have none.

        Generic samples, such as blank tiles and slices, are omitted too: they identify no patient.
        """
        row_mask = np.logical_or.reduce([self.get_split_row_mask(split) for split in splits])
        if self._generic_flags is not None:
            row_mask &= self._generic_flags == 0
        return np.asarray(self.checksums[row_mask & (self.checksums != stored.NO_CHECKSUM)])

    def read_images(self, row_indices: IntArray) -> list[Pixels]:
        """Read and verify images of one patient. Adjacent images are read in one request.

        Args:
            row_indices: One or more rows of the same patient, each of which has an image.

        Returns:
            One uint8 [channels, size, size] array per row, with that image's own channel count.
            For precomputed features, one float32 [feature_width] array per row.

        Raises:
            TrajdistError: If the shard is unreadable, or an image does not match its checksum.
        """
        # These are separate statements because mypy takes a minute to check the nested expression.
        first_row = int(row_indices[0])
        patient_index = int(self.patient_indices[first_row])
        shard_index = int(self.shard_indices[patient_index])
        shard_name = self.header.shards[shard_index].name
        size, width = self.header.size, self.header.feature_width
        dtype, shape = (np.dtype("<f4"), (width,)) if width else (np.dtype("u1"), (-1, size, size))
        channel_bytes = dtype.itemsize * (width or size**2)
        starts = self.byte_offsets[row_indices]
        ends = starts + self.channel_counts[row_indices].astype(np.int64) * channel_bytes
        gaps = starts[1:] - ends[:-1]
        max_gap = MAX_COALESCED_FEATURE_GAP_BYTES if width else MAX_COALESCED_GAP_BYTES
        request_boundaries = np.flatnonzero((gaps < 0) | (gaps > max_gap)) + 1
        images: list[Any] = []
        for indices in np.split(np.arange(len(row_indices)), request_boundaries):
            range_start, range_end = int(starts[indices[0]]), int(ends[indices[-1]])
            data = memoryview(self.shard_store.read_range(shard_name, range_start, range_end))
            for index in indices:
                pixels = data[starts[index] - range_start : ends[index] - range_start]
                if stored.compute_checksum(pixels) != self.checksums[row_indices[index]]:
                    raise TrajdistError(
                        f"the shard {self.shard_store.get_url(shard_name)} is corrupt: the image "
                        f"at byte {starts[index]} does not match its checksum. Copy or pack the "
                        "cohort again."
                    )
                images.append(np.frombuffer(pixels, dtype).reshape(shape))
        return images

    def read_stored_signatures(self, patient_indices: IntArray) -> Signatures | None:
        """Return the signatures of these patients' rows, or None if the cohort stores none.

        The result is also None if their table is unreadable, or `header.detect_copies` is false.
        """
        if not (self.header.detect_copies and self.can_read_table(stored.SIGNATURES_FILE)):
            return None
        signatures = self._read_columns(stored.SIGNATURES_FILE)["signature"]
        return signatures[self.get_patient_rows(patient_indices)]

    def load_signatures(self, patient_indices: IntArray) -> Signatures:
        """Return the signatures of these patients' rows, computing them if none are stored.

        That reads the patients' images from the shards. A row without an image has all zeros.
        """
        if (signatures := self.read_stored_signatures(patient_indices)) is not None:
            return signatures
        patient_signatures = map_with_prefetch(
            self._compute_signatures, patient_indices.tolist(), CONCURRENT_PATIENT_READS
        )
        return np.concatenate([np.zeros((0, SIGNATURE_BYTES), np.uint8), *patient_signatures])

    def _compute_signatures(self, patient_index: int) -> Signatures:
        """Read one patient's images, and return a signature per row, all zero without an image."""
        rows = self.get_patient_rows(np.array([patient_index]))
        signatures = np.zeros((len(rows), SIGNATURE_BYTES), np.uint8)
        if (has_image := self.has_image(rows)).any():
            images = Cohort.read_images(self, rows[has_image])  # a subclass may return features
            signatures[has_image] = list(map(compute_signature, images))
        return signatures

    def can_read_table(self, table_name: str) -> bool:
        """Return whether the optional table `table_name` exists, and this user may read it.

        It logs a warning if a local file exists without read permission.
        """
        if table_name not in self.header.tables or not self.store.is_file_accessible(table_name):
            return False
        url = self.store.get_url(table_name)
        if self.store.is_remote or os.access(url, os.R_OK):
            return True
        logger.warning(f"{url} is private to its owner, so results omit its columns.")
        return False

    def read_row_metadata(self, row_indices: IntArray) -> pd.DataFrame:
        """Read the `patient`, `series`, `time` and `image` of each row, then its kept columns.

        The values are the manifest's identifiers, or opaque keys if their table is unreadable.
        """
        if self.can_read_table(stored.IDENTIFIERS_FILE):
            table = self._read_rows(stored.IDENTIFIERS_FILE, row_indices)
            table = table.drop(columns=stored.ISSUER_COLUMN, errors="ignore")
        else:
            patient_indices = self.patient_indices[row_indices]
            image_indices = row_indices - self.patient_row_offsets[patient_indices]
            keys = pd.Series(map(stored.format_patient_key, patient_indices), dtype=str)
            fields = pd.Series(map(stored.format_image_field, image_indices), dtype=str)
            table = pd.DataFrame({"patient": keys, "series": self.series_indices[row_indices]})
            table = table.assign(time=self.times[row_indices], image=keys + "." + fields)
        return table.join(self.read_kept_columns(row_indices))

    def read_patient_identifiers(self, patient_indices: IntArray) -> list[tuple[str, str]]:
        """Return each patient's name and issuer (empty if unknown). The table must be readable."""
        table = self._read_rows(stored.IDENTIFIERS_FILE, self.patient_row_offsets[patient_indices])
        issuers = table.get(stored.ISSUER_COLUMN, [""] * len(table))
        return list(zip(table["patient"], issuers, strict=True))

    def read_kept_columns(self, row_indices: IntArray) -> pd.DataFrame:
        """Read the `pack --keep` columns as text. There are none if their table is unreadable."""
        if self.can_read_table(stored.KEPT_COLUMNS_FILE):
            return self._read_rows(stored.KEPT_COLUMNS_FILE, row_indices)
        return pd.DataFrame(index=range(len(row_indices)))

    def get_split_shards(self, *splits: str) -> list[ShardInfo]:
        """Return the shards that contain a patient of any of `splits`."""
        shard_indices = np.concatenate(
            [self.shard_indices[self.get_split_patients(split)] for split in splits]
        )
        return [self.header.shards[index] for index in np.flatnonzero(np.bincount(shard_indices))]

    def verify_integrity(self) -> None:
        """Verify the checksum of every shard and readable table.

        Raises:
            TrajdistError: If a file is corrupt, or a shard is missing.
        """
        self.read_row_metadata(np.arange(1))
        self.read_stored_signatures(np.arange(1))
        self.check_shards(*stored.SPLITS, verify_checksums=True)

    def check_shards(self, *splits: str, verify_checksums: bool = False) -> None:
        """Check that the shards of `splits` exist and have their recorded sizes.

        Args:
            *splits: The names of the splits.
            verify_checksums: Whether also to compute and compare each shard's SHA-256.

        Raises:
            TrajdistError: If a shard fails a check.
        """
        concurrency = CONCURRENT_SHARD_HASHES if verify_checksums else CONCURRENT_SIZE_REQUESTS
        find_corruption = partial(self._find_shard_corruption, verify_checksums)
        errors = map_with_prefetch(find_corruption, self.get_split_shards(*splits), concurrency)
        heading = f"the cohort {self.location} is corrupt; copy or pack it again"
        raise_if_errors(heading, filter(None, errors))

    def _find_shard_corruption(self, verify_checksum: bool, shard: ShardInfo) -> str | None:
        """Return a message if `shard` is missing or has the wrong size or SHA-256, or else None.

        The SHA-256 is compared only if `verify_checksum` is true.
        """
        if (size := self.store.get_file_size(shard.name)) is None:
            return f"{shard.name} is missing"
        if size != shard.size:
            return f"{shard.name} has {size} bytes, and should have {shard.size}"
        if verify_checksum and self.store.compute_sha256(shard.name) != shard.sha256:
            return f"{shard.name} does not match its checksum"
        return None

    def _read_header(self) -> CohortHeader:
        """Read `index.json`, and validate its format version and fields."""
        try:
            text = self.store.read_bytes(stored.HEADER_FILE)
        except MissingFileError as error:
            message = f"{self.location} is not a cohort: {error}. Create one with `trajdist pack`."
            raise TrajdistError(message) from None
        with self._translate_corruption_errors(stored.HEADER_FILE):
            fields = json.loads(text)
            check_format_version(self.location, fields["format_version"], stored.FORMAT_VERSION)
            return CohortHeader.model_validate(fields)

    def _read_columns(self, table_name: str) -> ColumnArrays:
        """Return zero-copy views of an Arrow table, so that a node's ranks share its pages."""
        table = pa.ipc.open_file(self._read_verified_table(table_name)).get_batch(0)
        return {
            name: column.flatten().to_numpy().reshape(len(column), -1)
            if pa.types.is_fixed_size_list(column.type)
            else column.to_numpy()
            for name, column in zip(table.schema.names, table.columns, strict=True)
        }

    def _read_rows(self, table_name: str, row_indices: IntArray) -> pd.DataFrame:
        """Read the rows `row_indices` of a verified Parquet table, with the index reset."""
        table = pd.read_parquet(pa.BufferReader(self._read_verified_table(table_name)))
        return table.iloc[row_indices].reset_index(drop=True)

    def _read_verified_table(self, table_name: str) -> Any:
        """Return a table's file as an Arrow buffer, after checking its SHA-256 in the header."""
        contents, digest = self.store.read_buffer_with_digest(table_name)
        with self._translate_corruption_errors(table_name):
            if digest != self.header.tables[table_name]:
                raise ValueError("the file does not match its checksum")
        return contents

    @contextmanager
    def _translate_corruption_errors(self, file_name: str) -> Iterator[None]:
        """Convert a `KeyError`, `TypeError` or `ValueError` to a corrupt-file `TrajdistError`."""
        try:
            yield
        except (KeyError, TypeError, ValueError) as error:
            raise TrajdistError(f"{self.store.get_url(file_name)} is corrupt: {error}") from None
