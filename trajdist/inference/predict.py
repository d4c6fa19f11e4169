"""The `predict` command: a table of predictions for image files, directories or manifests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL.PngImagePlugin import PngInfo

from trajdist.artifacts.weights import check_plugins_imported, read_model_info
from trajdist.cohort.target import describe_prediction
from trajdist.errors import TrajdistError
from trajdist.imaging.images import reject_volume_slices
from trajdist.inference.early_warning import predict_visit_risks
from trajdist.inference.embeddings_file import is_embeddings_file, write_embeddings
from trajdist.inference.image_sources import list_input_files
from trajdist.inference.output_formats import (
    HEAT_MAP_METADATA_KEY,
    HEAT_MAP_METADATA_VALUE,
    KEY_COLUMNS,
    is_heat_map,
    is_predict_attention_table,
    is_predict_table,
)
from trajdist.inference.prediction_inputs import InputGroup, build_pack_options, find_input_groups
from trajdist.inference.predictor import (
    PredictionBatch,
    Predictor,
    load_predictor,
    resolve_member_paths,
)
from trajdist.metrics.tables import append_label_columns
from trajdist.models.spec import ModelSpec
from trajdist.utils.allocator import configure_malloc_retention
from trajdist.utils.files import check_output_path, write_atomically, write_csv
from trajdist.utils.logging import get_logger
from trajdist.utils.progress import ProgressReporter

logger = get_logger(__name__)


def run_prediction(
    run_paths: Path | Sequence[Path],
    weights_name: str | None,
    input_paths: Sequence[Path],
    output_path: Path | None,
    manifest_options: dict[str, Any],
    heat_map_directory: Path | None = None,
    overwrite: bool = False,
    embeddings_path: Path | None = None,
    attention_path: Path | None = None,
) -> pd.DataFrame:
    """Predict for each input image or, with a model of visits or early warning, for each visit.

    Args:
        run_paths: A run directory or a weights file, or those of an ensemble's members.
        weights_name: "best", "last", or None for the run's default weights.
        input_paths: Image, volume or feature files, directories of those, or manifests.
        output_path: The `.csv` file to write, or None to only return the table.
        manifest_options: The options that control how a manifest is read; see `build_pack_options`.
        heat_map_directory: A directory in which to write one heat map for each image.
        overwrite: Whether to replace files that are not earlier outputs. Inputs are never replaced.
        embeddings_path: A `.parquet` file to write, with the columns `image` and `embedding`.
        attention_path: A `.csv` file to write, with the weight of each image in its visit.

    Returns:
        The predictions, with one row for each image or visit, in input order.

    Raises:
        TrajdistError: If an input cannot be read, an output path is in use, the model does not
            support a requested output, or the models cannot be averaged.
    """
    outputs = _PredictionOutputs(
        output_path, embeddings_path, heat_map_directory, attention_path, overwrite
    )
    outputs.check_names()
    weights_paths = resolve_member_paths(run_paths, weights_name)
    spec = read_model_info(weights_paths[0]).spec
    check_plugins_imported(weights_paths[0], spec, ["task"])
    outputs.check_paths([*weights_paths, *input_paths], spec)
    outputs.check_model_support(spec)
    configure_malloc_retention()
    if spec.is_early_warning:
        table = predict_visit_risks(
            weights_paths, input_paths, manifest_options, output_path is not None
        )
    else:
        predictor = load_predictor(weights_paths)
        pack_options = build_pack_options(spec, manifest_options)
        groups = find_input_groups(input_paths, pack_options, spec.pools_visits)
        table = _predict_groups(predictor, groups, outputs)
    if output_path:
        write_csv(output_path, table)
        logger.info(f"Predictions are in {output_path}")
    return table


@dataclass(frozen=True)
class _PredictionOutputs:
    """The output options of `run_prediction`."""

    table_path: Path | None
    embeddings_path: Path | None
    heat_map_directory: Path | None
    attention_path: Path | None
    overwrite: bool

    def check_names(self) -> None:
        """Raise `TrajdistError` if an output file has the wrong suffix, or is named twice."""
        for option, path, suffix in (
            ("--out", self.table_path, ".csv"),
            ("--embeddings", self.embeddings_path, ".parquet"),
            ("--attention", self.attention_path, ".csv"),
        ):
            if path and path.suffix.lower() != suffix:
                raise TrajdistError(f"{option} {path} must be a {suffix} file")
        paths = [path.resolve() for path in (self.table_path, self.attention_path) if path]
        if len(set(paths)) < len(paths):
            raise TrajdistError("--out and --attention must be different files")

    def check_model_support(self, spec: ModelSpec) -> None:
        """Raise `TrajdistError` if the model `spec` cannot produce a requested output."""
        if spec.is_early_warning and (self.heat_map_directory or self.embeddings_path):
            option = "--heat-maps" if self.heat_map_directory else "--embeddings"
            raise TrajdistError(f"an early-warning model does not support {option}")
        if self.attention_path and (spec.is_early_warning or not spec.pools_visits):
            raise TrajdistError("--attention requires a model trained with snapshot.unit=visit")
        if self.heat_map_directory and spec.pools_visits:
            raise TrajdistError("a model of visits does not support --heat-maps. Use --attention.")
        if self.heat_map_directory and (spec.preprocessing.volume or spec.preprocessing.features):
            raise TrajdistError("a model of volumes or features does not support --heat-maps")

    def check_paths(self, input_paths: Sequence[Path | str], spec: ModelSpec) -> None:
        """Raise `TrajdistError` if an output file would replace an input or an unrelated file."""
        if self.table_path:
            is_own_table = partial(is_predict_table, spec=spec)
            check_output_path(self.table_path, is_own_table, input_paths, self.overwrite)
        if self.embeddings_path:
            check_output_path(self.embeddings_path, is_embeddings_file, input_paths, self.overwrite)
        if path := self.attention_path:
            check_output_path(path, is_predict_attention_table, input_paths, self.overwrite)


def _predict_groups(
    predictor: Predictor, groups: list[InputGroup], outputs: _PredictionOutputs
) -> pd.DataFrame:
    """Return the predictions table, and write any heat maps, embeddings and attention.

    The caller writes the table.
    """
    spec, inputs = predictor.spec, [item for group in groups for item in group.inputs]
    paths = list_input_files(inputs)
    outputs.check_paths([*paths, *filter(None, (item.region.mask for item in inputs))], spec)
    if not (spec.preprocessing.volume or spec.preprocessing.features):
        reject_volume_slices(paths)
    heat_map_paths = []
    if directory := outputs.heat_map_directory:
        heat_map_paths = _choose_heat_map_paths(directory, paths, outputs.overwrite)
    if not spec.pools_visits:  # each tile of a directory is predicted separately
        groups = [InputGroup(keys, [item]) for keys, items in groups for item in items]
    key_rows: list[dict[str, Any]] = []
    output_batches, embedding_batches, attention_tables = [], [], []
    for batch in _predict_with_progress(predictor, groups, outputs):
        output_batches.append(batch.outputs)
        if outputs.embeddings_path:
            embedding_batches.append(batch.embeddings)
        if not spec.pools_visits:
            key_rows += [
                groups[info.source_index].keys | {"image": info.name} for info in batch.samples
            ]
            continue
        keys = groups[batch.samples[0].source_index].keys
        key_rows.append(keys | {"image_count": len(batch.samples)})
        if outputs.attention_path:
            visit_keys = {name: cell for name, cell in keys.items() if name != "image"}
            attention = batch.build_attention_table()
            attention_tables.append(attention.assign(visit=len(key_rows), **visit_keys))
    key_table = _order_key_columns(pd.DataFrame(key_rows))
    table = key_table.join(predictor.task.build_output_table(np.concatenate(output_batches)))
    if spec.pools_visits:
        table["image_count"] = table.pop("image_count")  # after the outputs, as in `evaluate`
    if directory:
        # The directory is private because its file names can identify patients.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        _write_heat_maps(predictor, inputs, heat_map_paths)
        table["heat_map"] = list(map(str, heat_map_paths))
    if outputs.embeddings_path:
        write_embeddings(outputs.embeddings_path, table["image"].tolist(), embedding_batches)
        logger.info(f"Embeddings are in {outputs.embeddings_path}")
    if outputs.attention_path:
        write_csv(outputs.attention_path, _order_key_columns(pd.concat(attention_tables)))
        logger.info(f"Attention weights are in {outputs.attention_path}")
    if outputs.table_path:
        for sentence in describe_prediction(predictor.label_name, predictor.positive_class):
            logger.info(sentence)
    return append_label_columns(table, predictor.label_name, predictor.positive_class)


def _predict_with_progress(
    predictor: Predictor, groups: list[InputGroup], outputs: _PredictionOutputs
) -> Iterator[PredictionBatch]:
    """Yield the predictions for `groups`, with a progress bar if they are written to a file."""
    pools_visits = predictor.spec.pools_visits
    sources: list[Any] = [group.inputs if pools_visits else group.inputs[0] for group in groups]
    is_visible = bool(outputs.table_path or outputs.embeddings_path or outputs.attention_path)
    unit = "visit" if pools_visits else "image"
    with ProgressReporter(unit, len(sources), is_visible=is_visible) as progress:
        for batch in predictor.predict_batches(sources):
            yield batch
            progress.update_progress(batch.samples[-1].source_index + 1)


def _order_key_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its `KEY_COLUMNS` first, which inputs of different types can reorder."""
    leading_columns = [name for name in KEY_COLUMNS if name in table]
    return table[[*leading_columns, *table.columns.drop(leading_columns)]]


def _choose_heat_map_paths(
    output_directory: Path, image_paths: list[Path], overwrite: bool
) -> list[Path]:
    """Return an output path for each of `image_paths`, after checking that it may be written.

    Each name is `NNNNN-STEM.png`, numbered from 1. `output_directory` must not contain an input
    image.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise TrajdistError(f"--heat-maps {output_directory} is a file, and must be a directory")
    resolved_directory = output_directory.resolve()
    input_paths = {image_path.resolve() for image_path in image_paths}
    if any(path.parent == resolved_directory for path in input_paths):
        raise TrajdistError(
            f"--heat-maps {output_directory} contains input images. Choose another directory."
        )
    output_paths = [
        output_directory / f"{number:05d}-{image_path.stem[:200]}.png"
        for number, image_path in enumerate(image_paths, 1)
    ]
    for path in output_paths:
        check_output_path(path, is_heat_map, {path.resolve()} & input_paths, overwrite)
    return output_paths


def _write_heat_maps(predictor: Predictor, inputs: list[Any], output_paths: list[Path]) -> None:
    """Write each image's heat map as an owner-only PNG, with the metadata of `is_heat_map`."""
    metadata = PngInfo()
    metadata.add_text(HEAT_MAP_METADATA_KEY, HEAT_MAP_METADATA_VALUE)
    for image, path in zip(predictor.heat_maps(inputs), output_paths, strict=True):
        with write_atomically(path, private=True) as temporary_path:
            image.save(temporary_path, "PNG", pnginfo=metadata)
