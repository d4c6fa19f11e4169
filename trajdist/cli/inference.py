"""The commands that apply a trained model: `predict` and `export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import trajdist
from trajdist.api.arguments import to_strings
from trajdist.cli.options import (
    DateOrderOption,
    DecimalSeparatorOption,
    EncodingOption,
    ImageDirectoryOption,
    OverwriteOption,
    PluginsOption,
    SheetOption,
    WeightsOption,
    create_column_option,
)
from trajdist.errors import TrajdistError

# These repeat `RunDirectory`, whose import would load PyTorch. A run has the last from its start.
RUN_MARKER_FILES = ("best.safetensors", "model.safetensors", "versions.jsonl")
RUN_ARGUMENT = Argument(
    metavar="RUN...",
    help="Directory of a trained run, or a weights file. Several are one ensemble.",
)

VisitColumnOption = Annotated[
    str | None,
    create_column_option(
        "Column that groups rows into visits, or `none`. Defaults to that of the training manifest."
    ),
]
RegionColumnOption = Annotated[
    str | None, create_column_option("Column to use instead of that of the training manifest.")
]
SideCodeOption = Annotated[
    str | None,
    Option(metavar="CODE", help="Code of this side, instead of that of the training manifest."),
]


def predict(
    run: Annotated[Path, RUN_ARGUMENT],
    inputs: Annotated[
        list[Path],
        Argument(
            metavar="IMAGE...", help="Images, volumes, feature files, directories or manifests."
        ),
    ],
    out: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="File to write. By default, the predictions are printed."),
    ] = None,
    weights: WeightsOption = None,
    image: Annotated[
        str | None,
        create_column_option(
            "Column of image files. Defaults to `image` or, for early warning, to that of the "
            "training manifest."
        ),
    ] = None,
    images: ImageDirectoryOption = None,
    sheet: SheetOption = None,
    encoding: EncodingOption = None,
    heat_maps: Annotated[
        Path | None, Option(metavar="DIR", help="Also write one heat map per image here.")
    ] = None,
    embeddings: Annotated[
        Path | None, Option(metavar="FILE.parquet", help="Also write the images' embeddings here.")
    ] = None,
    attention: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Also write each image's weight in its visit here."),
    ] = None,
    box: Annotated[
        str | None,
        Option(
            metavar="X,Y,WIDTH,HEIGHT",
            help="Columns to use instead of those of the training manifest.",
        ),
    ] = None,
    mask: RegionColumnOption = None,
    masks: Annotated[
        Path | None,
        Option(metavar="DIR", help="Directory of the masks. Defaults to that of the images."),
    ] = None,
    side: RegionColumnOption = None,
    left: SideCodeOption = None,
    right: SideCodeOption = None,
    patient: VisitColumnOption = None,
    series: VisitColumnOption = None,
    time: VisitColumnOption = None,
    date_order: DateOrderOption = None,
    decimal: DecimalSeparatorOption = None,
    plugins: PluginsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Predict for each image, or for each visit."""
    member_count = _count_leading_runs(run, to_strings(inputs))
    predictions = trajdist.predict(
        [run, *inputs[:member_count]] if member_count else run,
        inputs[member_count:] if member_count else inputs,
        out,
        weights=weights,
        image=image,
        images=images,
        sheet=sheet,
        encoding=encoding,
        heat_maps=heat_maps,
        embeddings=embeddings,
        attention=attention,
        box=box,
        mask=mask,
        masks=masks,
        side=side,
        left=left,
        right=right,
        patient=patient,
        series=series,
        time=time,
        date_order=date_order,
        decimal=decimal,
        plugins=plugins,
        overwrite=overwrite,
    )
    if out is None:
        print(predictions.to_string(index=False))


def _count_leading_runs(first_run: Path, arguments: list[str]) -> int:
    """Return how many of the arguments after `first_run` are further members of an ensemble.

    Raises:
        TrajdistError: If a run follows an input, or there is no input.
    """
    run_flags = [_is_run(Path(argument)) for argument in arguments]
    if Path(arguments[-1]) == first_run:  # a run's own directory may hold the images
        run_flags[-1] = False
    if all(run_flags):
        raise TrajdistError("every argument is a run. Add an image, a directory or a manifest.")
    run_count = run_flags.index(False)
    if any(run_flags[run_count:]):
        raise TrajdistError(
            f"the run {arguments[run_flags.index(True, run_count)]} follows "
            f"{arguments[run_count]}, which is not a run. Give all runs before the inputs."
        )
    return run_count


def _is_run(path: Path) -> bool:
    """Return whether `path` names a weights file, or a directory that `train` has written to."""
    if path.is_dir():
        return any((path / name).exists() for name in RUN_MARKER_FILES)
    return path.suffix == ".safetensors"


def export(
    run: Annotated[list[Path], RUN_ARGUMENT],
    out: Annotated[
        Path, Option(metavar="FILE.onnx", help="File to write. The model card goes beside it.")
    ],
    weights: WeightsOption = None,
    plugins: PluginsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Export the model of single images or visits as ONNX, with a model card."""
    trajdist.export(run, out, weights=weights, plugins=plugins, overwrite=overwrite)
