"""Creating and inspecting cohorts: `pack`, `index` and `inspect`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd

from trajdist.api.arguments import (
    DateOrder,
    DecimalSeparator,
    DepthMapping,
    FoldCount,
    ImageSize,
    LabelScope,
    PathArgument,
    RepeatableString,
    Side,
    SplitFraction,
    TaskName,
    VolumeAxis,
    to_location,
    to_path,
    validate_api_call,
)
from trajdist.api.pack_arguments import build_pack_options, read_options_file, resolve_paths
from trajdist.cohort.reader import Cohort
from trajdist.cohort.summary import format_cohort_summary, summarize_cohort
from trajdist.errors import TrajdistError
from trajdist.ingest.options import PackOptions
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

DEFAULT_CONTACT_SHEET_NAME = "contact-sheet.png"


@dataclass(frozen=True)
class CohortInfo:
    """A cohort's location and summary. It is accepted wherever the path of a cohort is.

    Attributes:
        location: The cohort's directory or URL, or None after `pack(dry_run=True)`.
        summary: The counts of patients, visits, images and labels, as in `inspect --json`.
        contact_sheet: The PNG file of sample timelines, if `inspect` wrote one.
    """

    location: str | None
    summary: dict[str, Any] = field(repr=False)
    contact_sheet: Path | None = None

    def format_summary(self) -> str:
        """Return `summary` as the text that the CLI prints."""
        return format_cohort_summary(self.summary)

    def __fspath__(self) -> str:
        if self.location is None:
            raise TrajdistError("this cohort was not written, because dry_run was set")
        return self.location

    def __str__(self) -> str:
        return self.location or repr(self)


@validate_api_call
def pack(
    manifest: PathArgument | pd.DataFrame,
    out: PathArgument | None = None,
    *,
    size: ImageSize | None = None,
    depth_mapping: DepthMapping | None = None,
    dry_run: bool = False,
    config: PathArgument | None = None,
    like: PathArgument | None = None,
    patient: str | None = None,
    series: str | None = None,
    time: RepeatableString = None,
    image: str | None = None,
    images: PathArgument | None = None,
    no_image: RepeatableString = None,
    box: RepeatableString = None,
    mask: str | None = None,
    masks: PathArgument | None = None,
    margin: float | None = None,
    side: str | None = None,
    left: str | int | None = None,
    right: str | int | None = None,
    bilateral: bool | None = None,
    mirror: Side | None = None,
    greyscale: bool | None = None,
    window: str | Sequence[float] | None = None,
    volume: VolumeAxis | None = None,
    slices: int | None = None,
    features: bool | None = None,
    label: RepeatableString = None,
    finding: str | None = None,
    label_separator: str | None = None,
    label_name: str | None = None,
    task: TaskName | None = None,
    positive: str | None = None,
    grades: str | None = None,
    label_scope: LabelScope | None = None,
    event_time: RepeatableString = None,
    event_offset: RepeatableString = None,
    follow_up: str | None = None,
    horizon: float | None = None,
    measure: RepeatableString = None,
    static: RepeatableString = None,
    labels: PathArgument | pd.DataFrame | Sequence[PathArgument | pd.DataFrame] | None = None,
    labels_sheet: str | None = None,
    join: RepeatableString = None,
    stacked_header: RepeatableString = None,
    unpivot: RepeatableString = None,
    extract: RepeatableString = None,
    map: RepeatableString = None,
    merge_rows: bool | None = None,
    where: RepeatableString = None,
    keep: RepeatableString = None,
    missing: RepeatableString = None,
    skip_bad: bool | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalSeparator | None = None,
    time_backwards: bool | None = None,
    split: str | None = None,
    test_list: PathArgument | None = None,
    val: SplitFraction | None = None,
    test: SplitFraction | None = None,
    folds: FoldCount | None = None,
    seed: int | None = None,
    patient_namespace: str | None = None,
    detect_copies: bool | None = None,
) -> CohortInfo:
    """Create a cohort from a table and its images, or from a directory of images.

    An option that can be repeated on the command line takes one string or a list of strings. An
    option that is None takes its value from `config`, or else its default.

    Args:
        manifest: A DataFrame or a CSV, TSV, Excel or Parquet file with one row per image, a
            pattern such as "*.csv" of files to concatenate, or a directory of images.
        out: The cohort directory to create. Required unless `dry_run` is set.
        size: The side of the stored images, in pixels. Defaults to 224.
        depth_mapping: How images of more than 8 bits are converted. Defaults to "value_range".
        dry_run: Whether to only read and split the table, without reading images or writing.
        config: A YAML file of these options. Its paths are relative to the manifest's directory.
        like: A run whose size, depth mapping, preprocessing and classes are reused.
        patient: The column of patient identifiers. Defaults to "patient".
        series: The column that separates one patient's histories, such as left and right knee.
        time: The column of numbers or dates, which may be blank, or "none" if there is none.
            A second column has the time of day. Defaults to "time".
        image: The column of image files, whose directory and extension may be omitted. A
            directory is a bag of tiles, or a DICOM series. Defaults to "image".
        images: The directory that holds the images. Defaults to the manifest's directory.
        no_image: Values of the image column that mean that a visit has no image.
        box: The four columns with the x, y, width and height of the crop, in original pixels.
        mask: The column of mask files, whose bounding box is the crop.
        masks: The directory that holds the masks. Defaults to that of the images.
        margin: The fraction of the crop that is added on each side. Defaults to 0.05 for a mask.
        side: The column with the patient's side, which is also the default `series`.
        left: A value of the `side` column that means left, such as "2".
        right: A value of the `side` column that means right.
        bilateral: Whether to use the half of each image that shows the row's side.
        mirror: The side whose images are flipped horizontally.
        greyscale: Whether to convert colour images to greyscale.
        window: The centre and width of the displayed range, in modality units.
        volume: The plane of the stored slices, if each image is a volume.
        slices: The number of evenly spaced slices of each volume. Defaults to all.
        features: Whether each image is an HDF5 or .npy file of precomputed tile features.
        label: The columns of classes or lists of findings, or "none". Defaults to "label".
        finding: One finding or class to predict as 0 or 1, as "NAME" or "NAME=ALIAS".
        label_separator: The separator between findings. Defaults to "|".
        label_name: The name of what is predicted. Defaults to the label column's name.
        task: The type of the labels. By default, binary, multiclass or multilabel is inferred.
        positive: The class whose probability is predicted, if the class names do not determine it.
        grades: The grades of an ordinal task, in ascending order and separated by commas.
        label_scope: Whether a label describes the outcome of its series, or one visit. Defaults to
            "outcome" if no label changes within a series.
        event_time: The columns with the time of an outcome event, in the format of `time`.
        event_offset: The columns with the time from the image to an outcome event.
        follow_up: The column with the end of follow-up, in the format of the event column.
        horizon: For early warning, the time within which events or findings are predicted, in the
            unit of `time`, or in days if the times are dates.
        measure: Early-warning input columns that change over time, as "COL" or "COL=OFFSET_COL".
        static: Early-warning input columns with one value per series, such as age.
        labels: Further tables, with labels or other columns, to join to the manifest.
        labels_sheet: The worksheet of `labels`, or a second worksheet of the manifest.
        join: The join keys, as "COL" or "COL=LABELS_COL". Defaults to the shared columns.
        stacked_header: The tables that have two header rows, as "manifest" or a file name.
        unpivot: Columns to turn into one row per visit, as a pattern such as "{visit}XRKL".
        extract: Rules "COL=REGEX", each of whose named groups becomes a column.
        map: Rules "FROM=TO" that recode labels, or "COL=FROM=TO". Either value may be blank.
        merge_rows: Whether to merge an image's rows, such as one per finding, into one.
        where: Row filters: "COL=A,B" keeps the rows with these values, "COL!=A,B" drops them, and
            "COL>=18" compares numbers.
        keep: The columns to copy into the evaluation results.
        missing: Values that mean a missing label, time or event, as "MARK" or "COL=MARK".
        skip_bad: Whether to skip and list invalid rows, instead of raising an error.
        sheet: The manifest's worksheet. Defaults to the one that has the required columns.
        encoding: The text encoding of a CSV file. Defaults to UTF-8.
        date_order: The order of day, month and year in ambiguous dates such as 01/02/2020.
        decimal: The decimal separator, for ambiguous numbers such as 1,234.
        time_backwards: Whether later images have smaller times.
        split: The column of train, val and test, or "none". Defaults to "split" if it exists.
        test_list: A file with one image or patient of the test split per line.
        val: The fraction of patients in the validation split. Defaults to 0.15.
        test: The fraction of patients in the test split. Defaults to 0.15. With 1, every patient
            is in it, as external validation needs.
        folds: The number of cross-validation folds, for `data.fold`. Defaults to 5.
        seed: The random seed of the splits and folds. Defaults to 0.
        patient_namespace: The issuer of the patient identifiers, such as a hospital. Equal
            identifiers in different namespaces are different patients.
        detect_copies: Whether to treat re-encoded copies of an image as the same image. Defaults
            to True.

    Returns:
        The cohort's location and summary.

    Raises:
        TrajdistError: If an argument, a row or an image is invalid, or `out` is not empty.
    """
    given = {name: value for name, value in locals().copy().items() if value is not None}
    from trajdist.ingest.pack import pack_cohort, preview_cohort
    from trajdist.ingest.tables.sources import get_base_directory

    source = manifest if isinstance(manifest, pd.DataFrame) else to_path(manifest)
    base_directory = get_base_directory(source)
    stored = {} if config is None else read_options_file(to_path(config), signature(pack))
    arguments = resolve_paths(stored, base_directory) | resolve_paths(given, Path())
    options, image_size = build_pack_options(arguments, base_directory)
    if dry_run:
        return CohortInfo(None, summarize_cohort(preview_cohort(source, options)))
    if out is None:
        raise TrajdistError("--out is required: name the directory to create, or use --dry-run")
    cohort = pack_cohort(source, to_path(out), options, image_size)
    return CohortInfo(cohort.location, summarize_cohort(cohort))


@validate_api_call
def index(
    directory: PathArgument,
    *,
    label_name: str | None = None,
    task: TaskName | None = None,
    positive: str | None = None,
    grades: str | None = None,
    label_scope: LabelScope | None = None,
    date_order: DateOrder | None = None,
    val: SplitFraction | None = None,
    test: SplitFraction | None = None,
    folds: FoldCount = 5,
    seed: int = 0,
    patient_namespace: str | None = None,
    detect_copies: bool = True,
    overwrite: bool = False,
) -> CohortInfo:
    """Turn a directory of existing WebDataset shards into a cohort, by writing their index.

    Args:
        directory: The directory of shards, in the format that docs/formats.md specifies.
        label_name: As in `pack`.
        task: As in `pack`.
        positive: As in `pack`.
        grades: As in `pack`.
        label_scope: As in `pack`.
        date_order: As in `pack`.
        val: As in `pack`.
        test: As in `pack`.
        folds: As in `pack`.
        seed: As in `pack`.
        patient_namespace: As in `pack`.
        detect_copies: As in `pack`.
        overwrite: Whether to replace unrelated files that have the names of the index files.

    Returns:
        The cohort's location and summary.

    Raises:
        TrajdistError: If an argument or a shard is invalid.
    """
    from trajdist.ingest.index_shards import index_shards

    options = PackOptions(
        label_name=label_name,
        task=task,
        positive=positive,
        grades=grades,
        label_scope=label_scope,
        date_order=date_order,
        val=val,
        test=test,
        folds=folds,
        seed=seed,
        patient_namespace=patient_namespace,
        detect_copies=detect_copies,
    )
    cohort = index_shards(to_path(directory), options, overwrite)
    return CohortInfo(cohort.location, summarize_cohort(cohort))


@validate_api_call
def inspect(
    cohort: PathArgument, *, contact_sheet: PathArgument | bool = True, overwrite: bool = False
) -> CohortInfo:
    """Summarize a cohort, verify its checksums, and draw a contact sheet of sample timelines.

    Args:
        cohort: The cohort's directory or URL.
        contact_sheet: The PNG file to write. True writes it in the cohort's directory, if that is
            writable. False writes none, and neither does a cohort without pixels.
        overwrite: Whether to replace that file even if it is not a contact sheet.

    Returns:
        The cohort's location and summary, and the path of the contact sheet if one was written.

    Raises:
        TrajdistError: If the cohort is missing or corrupt, or `contact_sheet` cannot be replaced.
    """
    from trajdist.cohort.contact_sheet import can_replace_with_contact_sheet, write_contact_sheet

    sheet_path = None if isinstance(contact_sheet, bool) else to_path(contact_sheet)
    if sheet_path and sheet_path.suffix.lower() != ".png":
        raise TrajdistError(f"--contact-sheet {sheet_path} must be a .png file")
    if sheet_path and not overwrite and not can_replace_with_contact_sheet(sheet_path):
        raise TrajdistError(
            f"--contact-sheet {sheet_path} exists and is not a contact sheet. Choose another "
            "path, or replace it with --overwrite."
        )
    reader = Cohort(to_location(cohort))
    reader.verify_integrity()
    summary = summarize_cohort(reader)
    if not reader.header.channels or reader.header.feature_width:
        return CohortInfo(reader.location, summary)
    if contact_sheet is True and os.access(reader.location, os.W_OK):
        # The cohort's directory already holds these images, so the sheet discloses nothing new.
        sheet_path = Path(reader.location, DEFAULT_CONTACT_SHEET_NAME)
        if not overwrite and not can_replace_with_contact_sheet(sheet_path):
            logger.warning(f"{sheet_path} is not a contact sheet, so it was not replaced.")
            sheet_path = None
    if sheet_path:
        write_contact_sheet(reader, sheet_path)
    return CohortInfo(reader.location, summary, sheet_path)
