"""The commands that measure trained models: `evaluate` and `compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import trajdist
from trajdist.api.arguments import PopulationName, ScoredSplitName
from trajdist.cli.options import OverwriteOption, PluginsOption, WeightsOption

SplitOption = Annotated[
    ScoredSplitName, Option(help="Split to score. `all` scores every patient of --data.")
]
CohortOption = Annotated[
    str | None, Option(metavar="COHORT", help="Cohort to score. Defaults to the training cohort.")
]
TrainingCohortsOption = Annotated[
    list[str] | None,
    Option(metavar="COHORT", help="New location of a training cohort that moved. Repeatable."),
]


def evaluate(
    run: Annotated[
        list[Path],
        Argument(metavar="RUN...", help="Directory of a trained run. Several are one ensemble."),
    ],
    split: SplitOption = "test",
    data: CohortOption = None,
    external: Annotated[
        bool, Option("--external", help="Report the results on --data as an external validation.")
    ] = False,
    baseline: Annotated[
        list[str] | None,
        Option(
            metavar="COL",
            help="Kept column for the clinical baseline, or `none`. Defaults to all. Repeatable.",
        ),
    ] = None,
    training_data: TrainingCohortsOption = None,
    weights: WeightsOption = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Output directory. Defaults to RUN/eval/SPLIT.")
    ] = None,
    report: Annotated[bool, Option(help="Also write report.html and images.html.")] = True,
    plugins: PluginsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Score a run or an ensemble, on any number of ranks."""
    trajdist.evaluate(
        run,
        split=split,
        data=data,
        external=external,
        baseline=baseline,
        training_data=training_data,
        weights=weights,
        out=out,
        report=report,
        plugins=plugins,
        overwrite=overwrite,
    )


def compare(
    runs: Annotated[
        list[Path],
        Argument(metavar="RUN RUN...", help="Directories of runs. The first is the reference."),
    ],
    split: SplitOption = "test",
    data: CohortOption = None,
    population: Annotated[
        PopulationName, Option(help="All samples, each series' first, or whole histories.")
    ] = "all",
    training_data: TrainingCohortsOption = None,
    weights: WeightsOption = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Output directory. Defaults to eval/compare-HASH in RUN."),
    ] = None,
    plugins: PluginsOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Compare runs on the same patients, with paired intervals."""
    trajdist.compare(
        runs,
        split=split,
        data=data,
        population=population,
        training_data=training_data,
        weights=weights,
        out=out,
        plugins=plugins,
        overwrite=overwrite,
    )
