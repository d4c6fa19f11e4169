"""Using a trained model: `predict`, `export` and `load`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trajdist.api.arguments import (
    DateOrder,
    DecimalSeparator,
    PathArgument,
    RepeatablePath,
    WeightsName,
    to_path,
    to_run_paths,
    to_strings,
    validate_api_call,
)
from trajdist.api.process_state import preserve_process_state, suspend_garbage_collection
from trajdist.errors import TrajdistError
from trajdist.registry import import_plugins
from trajdist.utils.logging import get_logger

if TYPE_CHECKING:
    import pandas as pd
    import torch

    from trajdist.inference.predictor import Predictor

logger = get_logger(__name__)


@validate_api_call
def predict(
    run: PathArgument | Sequence[PathArgument],
    inputs: RepeatablePath,
    out: PathArgument | None = None,
    *,
    weights: WeightsName | None = None,
    image: str | None = None,
    images: PathArgument | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    heat_maps: PathArgument | None = None,
    embeddings: PathArgument | None = None,
    attention: PathArgument | None = None,
    box: str | list[str] | None = None,
    mask: str | None = None,
    masks: PathArgument | None = None,
    side: str | None = None,
    left: str | None = None,
    right: str | None = None,
    patient: str | None = None,
    series: str | None = None,
    time: str | None = None,
    date_order: DateOrder | None = None,
    decimal: DecimalSeparator | None = None,
    plugins: RepeatablePath = None,
    overwrite: bool = False,
) -> "pd.DataFrame":
    """Predict from each image, from each visit, or at each visit of a history (early warning).

    For images that are already in memory, use `load`.

    Args:
        run: The run's directory or a weights file, or a list of those as one ensemble.
        inputs: Image, volume or feature files, directories of those, or manifests.
        out: A CSV file to write the predictions to.
        weights: The weights to use. Defaults to "best" if the run was validated, else "last".
        image: A manifest's column of image files. Defaults to "image" or, for early warning, to
            the column that the training cohort was packed with.
        images: The directory that holds a manifest's images. Defaults to the manifest's directory.
        sheet: A manifest's worksheet. Defaults to the one that has the required columns.
        encoding: The text encoding of a CSV manifest. Defaults to UTF-8.
        heat_maps: A directory to write one heat map per image to.
        embeddings: A Parquet file to write the images' embeddings to.
        attention: For a model of visits, a CSV file to write the weight of each image to.
        box: The four columns of the crop, if they differ from those in training.
        mask: The column of mask files, if it differs from that in training.
        masks: The directory that holds the masks. Defaults to that of the images.
        side: The column of the patient's side, if it differs from that in training.
        left: The value of the side column that means left, if it differs from that in training.
        right: The value of the side column that means right, if it differs from that in training.
        patient: For a model of visits or early warning, the patient column, if it differs from that
            in training. For a model of visits, "none" makes each row a visit.
        series: The column of a patient's series, if it differs from that in training, or "none".
        time: The time column, if it differs from that in training. For a model of visits, "none"
            makes each series one visit.
        date_order: The order of day, month and year in ambiguous dates such as 01/02/2020.
        decimal: The decimal separator, for ambiguous numbers such as 1,234.
        plugins: The modules or `.py` files to import, which register the run's custom components.
        overwrite: Whether to replace files that this function did not write, other than inputs.

    Returns:
        A table with one row per image or visit.

    Raises:
        TrajdistError: If an input cannot be read or lacks a column that the model's preprocessing
            needs, an output would replace an unrelated file, or a plugin is not imported.
    """
    input_paths = [to_path(path) for path in to_strings(inputs)]
    if not input_paths:
        raise TrajdistError("inputs is empty. Give at least one image, directory or manifest.")
    manifest_options = {
        "image": image,
        "images": to_path(images),
        "sheet": sheet,
        "encoding": encoding,
        "box": box,
        "mask": mask,
        "masks": to_path(masks),
        "side": side,
        "left": left,
        "right": right,
        "patient": patient,
        "series": series,
        "time": time,
        "date_order": date_order,
        "decimal": decimal,
    }
    given_options = {name: value for name, value in manifest_options.items() if value is not None}
    with suspend_garbage_collection():
        from trajdist.inference.predict import run_prediction

    import_plugins(to_strings(plugins))
    with preserve_process_state():
        return run_prediction(
            to_run_paths(run),
            weights_name=weights,
            input_paths=input_paths,
            output_path=to_path(out),
            manifest_options=given_options,
            heat_map_directory=to_path(heat_maps),
            overwrite=overwrite,
            embeddings_path=to_path(embeddings),
            attention_path=to_path(attention),
        )


@validate_api_call
def export(
    run: PathArgument | Sequence[PathArgument],
    out: PathArgument,
    *,
    weights: WeightsName | None = None,
    plugins: RepeatablePath = None,
    overwrite: bool = False,
) -> Path:
    """Export the model of single images or visits as ONNX, with a model card.

    Args:
        run: The run's directory or a weights file, or a list of those as one ensemble.
        out: The `.onnx` file to write. The model card is written beside it, with `.md` appended.
        weights: The weights to use. Defaults to "best" if the run was validated, else "last".
        plugins: The modules or `.py` files to import, which register the run's custom components.
        overwrite: Whether to replace files that this function did not write, other than inputs.

    Returns:
        The path of the ONNX file.

    Raises:
        TrajdistError: If the model does not predict from one image, the exported model's outputs
            differ from PyTorch's, or a plugin that the model needs is not imported.
    """
    with suspend_garbage_collection():
        from trajdist.inference.export import export_onnx

    import_plugins(to_strings(plugins))
    run_paths, output_path = to_run_paths(run), to_path(out)
    fit_thresholds = partial(_fit_ensemble_thresholds, run_paths, weights)
    with preserve_process_state():
        export_onnx(run_paths, weights, output_path, overwrite, fit_thresholds)
    return output_path


@validate_api_call
def load(
    run: PathArgument | Sequence[PathArgument],
    weights: WeightsName | None = None,
    device: "str | torch.device | None" = None,
    *,
    plugins: RepeatablePath = None,
) -> "Predictor":
    """Load a run's model of single images or visits, for prediction from Python.

    Args:
        run: The run's directory or a weights file, or a list of those as one ensemble.
        weights: The weights to use. Defaults to "best" if the run was validated, else "last".
        device: The device to predict on, such as "cpu". Defaults to the GPU if there is one.
        plugins: The modules or `.py` files to import, which register the run's custom components.

    Raises:
        TrajdistError: If the model does not predict from one image, or a plugin that it needs is
            not imported.
    """
    with suspend_garbage_collection():
        import torch

        from trajdist.inference.predictor import load_predictor, resolve_member_paths

    try:
        device_name = str(torch.empty(0, device=device).device) if device else None
    except (AssertionError, RuntimeError, TypeError) as error:
        raise TrajdistError(f"device={device!r} is invalid or unavailable: {error}") from None
    import_plugins(to_strings(plugins))
    return load_predictor(resolve_member_paths(to_run_paths(run), weights), device_name)


def _fit_ensemble_thresholds(run_paths: list[Path], weights_name: str | None) -> dict[str, float]:
    """Return the thresholds from the members' shared validation patients, if they have any."""
    from trajdist.artifacts.run_directory import RunDirectory
    from trajdist.evaluation.ensemble import fit_ensemble_thresholds

    if any(path.is_file() for path in run_paths):
        logger.warning(
            "the ensemble has no threshold, because a weights file does not identify its "
            "validation patients. To choose one, give every member as a run directory."
        )
        return {}
    return fit_ensemble_thresholds(list(map(RunDirectory, run_paths)), weights_name)
