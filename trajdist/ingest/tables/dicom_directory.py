"""Read a directory of DICOM files as a table, with a column for each requested header field."""

from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from pydicom.datadict import keyword_dict

from trajdist.errors import TrajdistError
from trajdist.imaging.volumes import VOLUME_SLICE_MESSAGE, find_volume_slices
from trajdist.ingest.diagnostics import BAD_IMAGE_CAUSE, ValidationReport
from trajdist.ingest.image_paths import find_hidden_entries, walk_files
from trajdist.ingest.options import NO_COLUMN, PATH_COLUMN, PackOptions
from trajdist.ingest.tables.dicom_fields import (
    DERIVED_COLUMNS,
    FOR_PRESENTATION,
    FOR_PROCESSING,
    LATERALITY_KEYWORDS,
    read_fields,
)
from trajdist.ingest.tables.dicom_times import compute_visit_times
from trajdist.ingest.tables.image_directory import NON_IMAGE_CAUSE
from trajdist.ingest.tables.reader import RawTable
from trajdist.ingest.tables.table import Table
from trajdist.ingest.tables.text import Cells, normalize_column_name
from trajdist.utils.parallel import ProcessPool
from trajdist.utils.progress import track_progress

BASE_KEYWORDS = ["PatientID", "StudyInstanceUID", "SeriesInstanceUID", "ImagePositionPatient"]
# These are columns of the table only if an option names them.
CHECKED_KEYWORDS = ["IssuerOfPatientID", "PresentationIntentType", "ViewPosition"]
# Two issuers can also have an accession number or a date in common.
ISSUER_SAFE_KEYS = ["IssuerOfPatientID", "StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
FILES_PER_CHUNK = 32


def read_dicom_directory(
    directory: Path, options: PackOptions, label_table_columns: list[str], process_pool: ProcessPool
) -> Table:
    """Build a table with one row per DICOM image, and report the files that are unusable.

    Hidden files, non-image objects and FOR PROCESSING copies are excluded without an error.

    Args:
        directory: The directory to search recursively.
        options: Each DICOM keyword that an option names becomes a column.
        label_table_columns: The header of the label table, if there is one. These names refer to
            that table instead of a DICOM field, unless they are join keys.
        process_pool: Reads the headers.

    Raises:
        TrajdistError: If `directory` contains no DICOM image.
    """
    label_columns = set(map(normalize_column_name, label_table_columns))
    extracted_columns = {
        normalize_column_name(name)
        for rule in options.extract_rules
        for name in rule.pattern.groupindex
    } - {normalize_column_name(rule.column) for rule in options.extract_rules}
    requested_columns = [
        name.removeprefix("manifest:")
        for name in options.get_used_columns()
        if normalize_column_name(name) not in label_columns | extracted_columns
    ]
    key_columns = [rule.partition("=")[0] for rule in options.join if rule != options.time]
    requested_keywords = _resolve_dicom_keywords(
        [*requested_columns, *key_columns, options.series or ""]
    )
    keywords = list(dict.fromkeys(BASE_KEYWORDS + requested_keywords))
    all_keywords = list(dict.fromkeys([*keywords, *CHECKED_KEYWORDS, "NumberOfFrames"]))
    fields = _read_directory(directory, all_keywords, process_pool)
    files = fields["file"]
    images = fields[(fields["error"] == "") & (fields["exclusion"] == "")]
    if images.empty:
        raise TrajdistError(f"{directory} contains no DICOM image")
    images = images.assign(patient=_qualify_patient_ids(images))
    duplicate_rows = _find_for_processing_duplicates(images, options)
    images = images.drop(duplicate_rows)

    derived_columns = {
        "patient": images["patient"],
        "time": compute_visit_times(images),
        "image": files,
    }
    columns = {keyword: fields[keyword] for keyword in keywords} | {PATH_COLUMN: files}
    normalized_keywords = set(map(normalize_column_name, keywords))
    patient_column = normalize_column_name(options.patient)
    is_patient_id = patient_column == normalize_column_name("PatientID")
    if is_patient_id:
        columns["PatientID"] = images["patient"]
    for role, cells in derived_columns.items():
        # An option may give this column the name that it has in the label table.
        option_value = getattr(options, role)
        name = option_value if normalize_column_name(option_value) in label_columns else role
        if normalize_column_name(name) not in normalized_keywords | extracted_columns:
            columns[name] = cells
    frame = pd.DataFrame(dict(enumerate(columns.values())), fields.index).fillna("")
    raw_table = RawTable(str(directory), list(columns), frame, row_locations=files)
    table = Table(raw_table, ValidationReport(str(directory)))
    if is_patient_id or patient_column not in normalized_keywords | extracted_columns:
        issuers_by_patient = images["IssuerOfPatientID"].groupby(images["patient"])
        table.patient_id_issuers = issuers_by_patient.transform("max")

    for reason, excluded in files.groupby(fields["exclusion"].mask(fields["exclusion"] == "")):
        table.exclude_rows(excluded, str(reason), NON_IMAGE_CAUSE)
    table.exclude_rows(
        files[duplicate_rows],
        f"a {FOR_PROCESSING} copy of a {FOR_PRESENTATION} image",
        "unprocessed copy of another image",
    )
    table.reject_rows(
        fields["error"][fields["error"] != ""],
        "cannot read this file as DICOM",
        cause=BAD_IMAGE_CAUSE,
    )
    table.row_indices = table.unfiltered_row_indices = images.index
    if options.preprocessing.volume:
        series_uids = images["SeriesInstanceUID"]
        is_slice = images["NumberOfFrames"].isin(["", "1"]) & (series_uids != "")
        table.volume_keys = series_uids.where(is_slice, images["file"])
    else:
        locations = {row: location or None for row, location in images["location"].items()}
        slice_files = files[files.index.isin(find_volume_slices(locations))]
        table.reject_rows(slice_files, f"the image {VOLUME_SLICE_MESSAGE}")
    _check_issuers(table, images, options, has_labels=bool(label_table_columns))
    _check_laterality(table, images, options)
    table.report.notes += _generate_header_warnings(images, options)
    return table


def _resolve_dicom_keywords(column_names: Iterable[str]) -> list[str]:
    """Return the DICOM keyword for each of `column_names` that is one."""
    keywords = {keyword.lower(): keyword for keyword in keyword_dict if keyword != "Time"}
    return [keywords[name] for name in map(normalize_column_name, column_names) if name in keywords]


def _read_directory(
    directory: Path, keywords: list[str], process_pool: ProcessPool
) -> pd.DataFrame:
    """Return one row per file, with the columns `keywords`, `DERIVED_COLUMNS` and `file`.

    Missing values are empty strings. Hidden entries are not read, and have only an `exclusion`.
    """
    names, hidden_names = list(walk_files(directory)), sorted(find_hidden_entries(directory))
    results = process_pool.map_items(
        partial(read_fields, directory, keywords), names, FILES_PER_CHUNK
    )
    rows = [*track_progress("header", results, len(names))]
    rows += [{"exclusion": "a hidden file or directory"}] * len(hidden_names)
    fields = pd.DataFrame(rows, columns=[*keywords, *DERIVED_COLUMNS], dtype=object).fillna("")
    return fields.assign(file=pd.Series(names + hidden_names, dtype=object))


def _qualify_patient_ids(images: pd.DataFrame) -> Cells:
    """Return PatientID, as `ID (issuer)` where that ID occurs under several issuers."""
    patient_ids, issuers = images["PatientID"], images["IssuerOfPatientID"]
    issuer_counts = (
        issuers.str.casefold().mask(issuers == "").groupby(patient_ids).transform("nunique")
    )
    is_shared = (issuer_counts > 1) & (patient_ids != "")
    return patient_ids.mask(is_shared, patient_ids + " (" + issuers + ")")


def _check_issuers(
    table: Table, images: pd.DataFrame, options: PackOptions, has_labels: bool
) -> None:
    """Report rows whose PatientID occurs under several issuers and cannot be disambiguated.

    Such a row has no issuer or, if `has_labels`, is joined to the label table by keys that two
    issuers can share. All shared IDs are counted in a note.
    """
    shared_id_images = images[images["patient"] != images["PatientID"]]
    if shared_id_images.empty:
        return
    table.report.notes.append(
        f"{shared_id_images['PatientID'].nunique()} PatientIDs occur under several issuers, and "
        f"are a separate patient under each, such as {shared_id_images['patient'].max()!r}."
    )
    table.reject_rows(
        shared_id_images["PatientID"][shared_id_images["IssuerOfPatientID"] == ""],
        "this PatientID occurs under several issuers, and this file has no IssuerOfPatientID",
    )
    key_columns = {normalize_column_name(rule.partition("=")[0]) for rule in options.join}
    has_safe_key = bool(
        key_columns & set(map(normalize_column_name, [*ISSUER_SAFE_KEYS, options.image]))
    )
    if has_labels and (not has_safe_key or normalize_column_name(options.patient) in key_columns):
        table.reject_rows(
            shared_id_images["patient"],
            "this PatientID occurs under several issuers, so it cannot identify a row of the "
            "labels. Use --join PatientID --join IssuerOfPatientID, without --patient",
        )


def _check_laterality(table: Table, images: pd.DataFrame, options: PackOptions) -> None:
    """Report patients with left and right images, which would form one trajectory.

    --series, `--time none` and a --where rule on laterality each disable the check.
    """
    if options.series or options.time == NO_COLUMN or _is_filtered_by(options, LATERALITY_KEYWORDS):
        return
    lateral_images = images[images["side"].isin(["L", "R"])]
    has_both_sides = lateral_images.groupby("patient")["side"].transform("nunique") > 1
    table.reject_rows(
        lateral_images["side"][has_both_sides],
        "this patient has left and right images. Use --series Laterality for one trajectory per "
        "side, or --series PatientID for one trajectory of both",
        is_skippable=False,
    )


def _find_for_processing_duplicates(images: pd.DataFrame, options: PackOptions) -> "pd.Index[int]":
    """Return the FOR PROCESSING rows whose study has the same view FOR PRESENTATION.

    The result is empty if --where filters by PresentationIntentType or SOPClassUID.
    """
    if _is_filtered_by(options, ["PresentationIntentType", "SOPClassUID"]):
        return images.index[:0]
    studies = images["StudyInstanceUID"]
    views = images[["patient", "side", "ViewPosition"]].assign(
        study=studies.mask(studies == "", images["time"].str[:8]), row=images.index
    )
    raw_views = views[images["PresentationIntentType"] == FOR_PROCESSING]
    presented_views = views[images["PresentationIntentType"] == FOR_PRESENTATION]
    pairs = raw_views.merge(presented_views, on=["patient", "study"], suffixes=("", "_presented"))
    for column in ("side", "ViewPosition"):
        raw_values, presented_values = pairs[column], pairs[f"{column}_presented"]
        is_unknown = (raw_values == "") | (presented_values == "")
        pairs = pairs[(raw_values == presented_values) | is_unknown]
    return images.index[images.index.isin(pairs["row"])]


def _is_filtered_by(options: PackOptions, keywords: Iterable[str]) -> bool:
    """Return whether a --where rule names any of `keywords`."""
    filtered_columns = {normalize_column_name(rule.column) for rule in options.filter_rules}
    return not filtered_columns.isdisjoint(map(normalize_column_name, keywords))


def _generate_header_warnings(images: pd.DataFrame, options: PackOptions) -> Iterator[str]:
    """Yield notes on patients whose sex or birth date varies, and on mixed presentation intents."""
    variant_counts = images.groupby("patient")["demographics"].nunique()
    if len(inconsistent_ids := variant_counts.index[variant_counts > 1]):
        yield (
            f"Check {len(inconsistent_ids)} PatientIDs, such as {inconsistent_ids[0]}: their sex "
            "or birth date varies."
        )
    is_raw = images["PresentationIntentType"] == FOR_PROCESSING
    if (
        is_raw.any()
        and not is_raw.all()
        and not _is_filtered_by(options, ["PresentationIntentType"])
    ):
        yield (
            f"{is_raw.sum()} {FOR_PROCESSING} images have no {FOR_PRESENTATION} copy, and are "
            f"kept. --where 'PresentationIntentType!={FOR_PROCESSING}' excludes them."
        )
