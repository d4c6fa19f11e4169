"""The file names and the header of a stored cohort, which docs/formats.md describes."""

import hashlib
from typing import Any, Literal, get_args

from pydantic import BaseModel, field_validator

from trajdist.cohort.target import TaskName
from trajdist.imaging.depth import VERSION_1_DEPTH_MAPPING, DepthMapping
from trajdist.imaging.preprocessing import NO_PREPROCESSING, Preprocessing

FORMAT_VERSION = 2  # the newest version; see `CohortHeader.format_version`
HEADER_FILE = "index.json"
IMAGES_FILE = "images.arrow"
PATIENTS_FILE = "patients.arrow"
SIGNATURES_FILE = "signatures.arrow"
KEPT_COLUMNS_FILE = "kept.parquet"
IDENTIFIERS_FILE = "identifiers.parquet"
SKIPPED_ROWS_FILE = "skipped.csv"
OPTIONS_FILE = "pack.yaml"
ISSUER_COLUMN = "issuer"  # an optional column of IDENTIFIERS_FILE

SIDES = ("right", "left")  # the optional `side` column of IMAGES_FILE has indices into this
UNDATED_VISIT = -1  # the visit index of an image without a time
NO_FOLD = -1
NO_CHECKSUM = 0  # for a row with no image and too few measurements to identify it

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
LabelScope = Literal["outcome", "visit"]


class ShardInfo(BaseModel):
    """A shard's path relative to the cohort, its size in bytes and its SHA-256 digest."""

    name: str
    size: int
    sha256: str

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        """Reject a shard path that is absolute or has a `..` component."""
        if name.startswith("/") or ".." in name.split("/"):
            raise ValueError("a shard's path is outside the cohort")
        return name


class RowFlow(BaseModel):
    """How the number of rows changed from the source table to the cohort.

    Attributes:
        source_row_count: The number of data rows in the source table.
        changes: The signed change in the row count, by cause, in order and without zeros. Their
            sum plus `source_row_count` is the cohort's row count.
    """

    source_row_count: int
    changes: dict[str, int] = {}


class CohortSchema(BaseModel):
    """The interpretation of a cohort's labels, times and tabular inputs."""

    task: TaskName
    classes: list[str]
    finding: str | None  # the finding that was selected as a binary task's label
    label_scope: LabelScope
    times_are_days: bool
    folds: int
    label_name: str | None = None  # what is predicted; see `CohortIndex.label_name`
    inputs: list[str] = []  # for early warning: numeric columns' names, or COLUMN=CATEGORY
    reading: dict[str, Any] = {}  # the options of `pack` that `predict` needs too


class CohortHeader(CohortSchema):
    """The contents of `index.json`: the schema, the image shape and the files' digests."""

    format_version: int = 1  # 2 only if a reader of version 1 would misread the cohort
    size: int  # the side of each image, in pixels; 0 for feature vectors
    channels: int  # 0 if no row has an image; 1 for feature vectors
    feature_width: int | None = None  # set if the samples are float32 vectors instead of images
    content: str  # a hash of the pixels, labels, times and splits, wherever they are stored
    shards: list[ShardInfo]
    tables: dict[str, str]  # the SHA-256 digest of each table, by file name
    # None of the following fields is part of the fingerprint.
    depth_mapping: DepthMapping = VERSION_1_DEPTH_MAPPING
    depends_on_mapping: bool | None = None  # whether any image does; None if it was not recorded
    patient_namespace: str | None = None  # identifiers are compared only within one namespace
    detect_copies: bool = True
    preprocessing: Preprocessing = NO_PREPROCESSING
    row_flow: RowFlow | None = None  # None if it was not recorded


def format_patient_key(patient_index: int) -> str:
    """Return the WebDataset key of a patient's sample in a shard."""
    return f"{patient_index:08d}"


def format_image_field(image_index: int) -> str:
    """Return the field name of the image at `image_index` within a patient's sample."""
    return f"{image_index:05d}.npy"


def compute_checksum(pixels: bytes | memoryview) -> int:
    """Return the first 8 bytes of the SHA-256 digest of `pixels`, as a signed integer.

    The checksum detects both corruption and identical images.
    """
    return int.from_bytes(hashlib.sha256(pixels).digest()[:8], signed=True)
