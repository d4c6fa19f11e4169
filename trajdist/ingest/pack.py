"""The `pack` command: validate the table, decode the images, then write the cohort."""

from functools import partial
from pathlib import Path

import pandas as pd

from trajdist.cohort.index import CohortIndex
from trajdist.cohort.reader import Cohort
from trajdist.errors import TrajdistError
from trajdist.imaging.sources import THUMBNAIL_SIZE
from trajdist.ingest.copies import compute_duplicate_group_ids
from trajdist.ingest.decoding import DecodingSettings, ImageFailure, check_image_files
from trajdist.ingest.diagnostics import BAD_IMAGE_CAUSE
from trajdist.ingest.image_identity import (
    find_placeholders,
    reject_conflicting_duplicates,
    reject_conflicting_labels,
)
from trajdist.ingest.image_paths import TEMPORARY_SUFFIX
from trajdist.ingest.image_sources import list_requested_images, locate_image_sources
from trajdist.ingest.index_builder import IndexData, build_index_data
from trajdist.ingest.manifest.inputs import compute_history_checksums
from trajdist.ingest.manifest.label_scope import resolve_label_scope
from trajdist.ingest.manifest.parser import Manifest, check_patient_limit, read_manifest
from trajdist.ingest.manifest.split_column import reject_split_leakage
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pixel_cache import PixelCache, open_pixel_cache
from trajdist.ingest.samples import RowSamples
from trajdist.ingest.tables.sources import get_base_directory, load_table
from trajdist.ingest.tables.text import Cells
from trajdist.ingest.writer import ShardLayout, write_index, write_shards
from trajdist.utils.files import is_url, write_atomically
from trajdist.utils.parallel import ProcessPool, open_process_pool
from trajdist.utils.permissions import PRIVATE_DIRECTORY_MODE

GRAYSCALE_SHARD_BYTES = 256 * 2**20
MAX_IMAGES_PER_PATIENT = 1_000_000


def pack_cohort(
    source: Path | pd.DataFrame,
    output_directory: Path,
    options: PackOptions,
    image_size: int,
    shard_bytes: int = GRAYSCALE_SHARD_BYTES,
) -> Cohort:
    """Pack a table and its images into a new cohort.

    Decoded images are cached next to `output_directory`, so a failed or interrupted call resumes.

    If the error message truncates the invalid rows, `OUTPUT_DIRECTORY.problems.csv` lists them all.

    Args:
        source: A table file, a DataFrame or a directory of images. A table's relative image
            paths resolve against `options.images`, or else the file's directory or, for a
            DataFrame, the working directory.
        output_directory: The local directory to create. It must be absent or empty.
        options: How to parse the table and assign the splits.
        image_size: The side length of the stored images, in pixels.
        shard_bytes: The approximate size of a shard of grayscale images.

    Raises:
        TrajdistError: If an option, a row or an image is invalid. One error lists all such rows.
    """
    options.validate_options()
    output_directory = _validate_output_directory(output_directory)
    report_path = output_directory.with_name(f"{output_directory.name}.problems.csv")
    cache_directory = output_directory.with_name(output_directory.name + TEMPORARY_SUFFIX)
    with open_process_pool() as process_pool:
        table = load_table(source, options, process_pool)
        manifest = read_manifest(table, options)
        with table.report.collect_errors():  # an ambiguous scope is reported before decoding
            resolve_label_scope(manifest, options)
        raise_if_errors = partial(table.report.raise_if_errors, options.skip_bad, report_path)

        image_directory = _get_image_directory(source, options)
        files, images = _find_images(manifest, image_directory, options, process_pool)
        raise_if_errors()

        # The cache is private because it stores the images.
        cache_directory.mkdir(PRIVATE_DIRECTORY_MODE, parents=True, exist_ok=True)
        settings = DecodingSettings(image_size, options.depth_mapping, options.preprocessing)
        with open_pixel_cache(cache_directory, settings) as cache:
            samples = _decode_images(manifest, images, cache, process_pool)
            reject_conflicting_duplicates(manifest, samples.checksums)
            checksums = _append_history_checksums(manifest, samples.source_checksums)
            _reject_cross_split_duplicates(manifest, checksums)
            raise_if_errors()

            signatures = samples.source_signatures[: 0 if options.preprocessing.features else None]
            is_cropped = bool(options.preprocessing.get_required_columns())
            group_ids = compute_duplicate_group_ids(
                manifest,
                options,
                checksums,
                signatures,
                THUMBNAIL_SIZE if is_cropped else image_size,
            )
            raise_if_errors()

            files = files.loc[samples.counts.index]
            index_data = build_index_data(
                manifest, options, files, checksums, group_ids, samples.counts
            )
            with write_atomically(output_directory) as temporary_path:
                rows, rule = index_data.row_indices, options.preprocessing
                layout = _write_samples(
                    temporary_path, index_data, samples, image_size, shard_bytes
                )
                digests = samples.build_digests(rows, checksums)
                names = samples.build_names(rows, is_numbered=bool(rule.volume or rule.features))
                write_index(temporary_path, manifest, options, index_data, layout, digests, names)
    table.report.log_summary()
    return Cohort(output_directory)


def preview_cohort(source: Path | pd.DataFrame, options: PackOptions) -> CohortIndex:
    """Validate the table and build its index in memory, without locating or decoding any image.

    Images are compared by name only, so the rows and splits can differ from those of `pack_cohort`
    if files are unreadable or duplicated. Placeholder names such as `n/a` are invalid.
    """
    options.validate_options()
    with open_process_pool() as process_pool:
        table = load_table(source, options, process_pool)
        manifest = read_manifest(table, options)
    image_names = manifest.identifiers["image"].loc[lambda name: name != ""]
    is_placeholder = find_placeholders(image_names, manifest.identifiers["patient"])
    table.reject_rows(image_names[is_placeholder], "this is a placeholder, not an image name")
    image_names = image_names[~is_placeholder]
    _reject_cross_split_duplicates(manifest, image_names)
    reject_conflicting_labels(manifest, image_names, manifest.regions)
    table.report.raise_if_errors(options.skip_bad)
    index_data = build_index_data(manifest, options, image_names, image_names)
    table.report.log_summary()
    return _build_index(index_data)


def _build_index(index_data: IndexData) -> CohortIndex:
    return CohortIndex(index_data.schema, index_data.image_columns, index_data.patient_columns)


def _get_image_directory(source: Path | pd.DataFrame, options: PackOptions) -> Path:
    """Return the directory against which relative image paths are resolved."""
    is_directory = isinstance(source, Path) and source.is_dir()
    return options.images if options.images and not is_directory else get_base_directory(source)


def _find_images(
    manifest: Manifest, image_directory: Path, options: PackOptions, process_pool: ProcessPool
) -> tuple[Cells, pd.DataFrame]:
    """Locate the images, and report every problem that is detectable without decoding them.

    Returns:
        Each row's file or directory, and the result of `list_requested_images`.
    """
    table, image_names = manifest.table, manifest.identifiers["image"]
    sources = locate_image_sources(table, image_names, manifest.regions, image_directory, options)
    images = list_requested_images(table, sources, image_names, options)
    _check_image_limit(manifest, images.index)
    if not table.report.general_errors or len(images) == len(sources):
        unique_sources = list(dict.fromkeys(images["source"]))
        failures = check_image_files(unique_sources, process_pool, options.preprocessing)
        _reject_failed_images(manifest, images, list(map(failures.get, images["source"])))
    _reject_cross_split_duplicates(manifest, sources["file"])
    reject_conflicting_labels(manifest, sources["file"], sources["region"])
    return sources["file"], images


def _decode_images(
    manifest: Manifest, images: pd.DataFrame, cache: PixelCache, process_pool: ProcessPool
) -> RowSamples:
    """Decode the `images` of the valid rows, and report the rows for which that fails."""
    report = manifest.table.report
    images = images[~images.index.isin(report.get_invalid_rows())]
    requests = list(zip(images["source"], images["region"], strict=True))
    tile_sources = set(images["source"][images.index.duplicated(keep=False)])
    failures = cache.decode_images(requests, process_pool, tile_sources)
    _reject_failed_images(manifest, images, list(map(failures.get, requests)))
    samples = RowSamples(images[~images.index.isin(report.get_invalid_rows())], cache)
    _check_image_limit(manifest, samples.counts.index.repeat(samples.counts.to_numpy()))
    return samples


def _write_samples(
    output_directory: Path,
    index_data: IndexData,
    samples: RowSamples,
    image_size: int,
    shard_bytes: int,
) -> ShardLayout:
    """Write the shards. The vectors of one feature file are stored as one matrix."""
    rows, index = index_data.row_indices, _build_index(index_data)
    data = samples.iterate_samples(rows)
    if not (width := samples.feature_width):
        return write_shards(
            output_directory, index, data, image_size, max(1, shard_bytes // image_size**2)
        )
    counts = samples.counts.reindex(rows, fill_value=0).to_numpy() * ~rows.duplicated()
    return write_shards(
        output_directory, index, data, 0, max(1, shard_bytes // (4 * width)), width, counts
    )


def _check_image_limit(manifest: Manifest, row_indices: "pd.Index[int]") -> None:
    """Report patients with too many images. `row_indices` repeats a row for each of its images."""
    patients = manifest.identifiers["patient"].loc[row_indices]
    check_patient_limit(manifest.table, patients, "images", MAX_IMAGES_PER_PATIENT)


def _append_history_checksums(manifest: Manifest, image_checksums: Cells) -> Cells:
    """Extend `image_checksums` with the checksum of the history of each row without an image."""
    if not manifest.inputs:
        return image_checksums
    history_checksums = compute_history_checksums(manifest.inputs, manifest.series, manifest.time)
    history_checksums = history_checksums.drop(image_checksums.index, errors="ignore")
    checksums: Cells = pd.concat([image_checksums, history_checksums])
    return checksums


def _validate_output_directory(output_directory: Path) -> Path:
    """Return the absolute `output_directory`, or raise if a cohort cannot be created there."""
    if is_url(str(output_directory).replace(":/", "://")):
        raise TrajdistError("--out must be a local directory. Pack there, then upload the cohort.")
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise TrajdistError(
            f"{output_directory} already exists. Remove it, or choose another --out."
        )
    # The finished cohort is renamed to `output_directory`, which fails for these two.
    if output_directory.resolve() == Path.cwd() or output_directory.is_mount():
        raise TrajdistError(
            f"{output_directory} cannot be replaced. Name a new subdirectory with --out."
        )
    return output_directory.resolve()


def _reject_failed_images(
    manifest: Manifest, images: pd.DataFrame, failures: list[ImageFailure | None]
) -> None:
    """Report the rows of the `images` that failed, grouped by reason. A row is reported once."""
    failed_names = images["name"][[failure is not None for failure in failures]]
    details = pd.DataFrame(list(filter(None, failures)), failed_names.index, ImageFailure._fields)
    details["name"] = failed_names.to_numpy()
    for reason, group in details[~details.index.duplicated()].groupby("reason"):
        suffixes = [f" ({detail})".removesuffix(" ()") for detail in group["detail"]]
        manifest.table.reject_rows(
            group["name"] + suffixes, f"the image {reason}", cause=BAD_IMAGE_CAUSE
        )


def _reject_cross_split_duplicates(manifest: Manifest, identity_keys: Cells) -> None:
    """Report equal `identity_keys` that the manifest's split column puts in different splits."""
    image_names = manifest.identifiers["image"]
    names = image_names.mask(image_names == "", manifest.identifiers["patient"])
    description = "identical images or histories" if manifest.inputs else "identical images"
    reject_split_leakage(manifest.table, identity_keys, names, manifest.split, description)
