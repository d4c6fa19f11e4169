"""Measuring trained models: `evaluate` and `compare`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from trajdist.api.arguments import (
    PathArgument,
    PopulationName,
    RepeatablePath,
    RepeatableString,
    ScoredSplitName,
    WeightsName,
    to_location,
    to_path,
    to_run_paths,
    to_strings,
    validate_api_call,
)
from trajdist.api.process_state import preserve_process_state, suspend_garbage_collection
from trajdist.errors import TrajdistError
from trajdist.registry import import_plugins

if TYPE_CHECKING:
    import torch

    from trajdist.artifacts.run_directory import RunDirectory
    from trajdist.evaluation.compare import ComparisonResult
    from trajdist.evaluation.evaluate import EvaluationResult
    from trajdist.evaluation.setup import EvaluationOptions


@validate_api_call
def evaluate(
    run: PathArgument | Sequence[PathArgument],
    *,
    split: ScoredSplitName = "test",
    data: PathArgument | None = None,
    external: bool = False,
    baseline: RepeatableString = None,
    training_data: RepeatablePath = None,
    weights: WeightsName | None = None,
    out: PathArgument | None = None,
    report: bool = True,
    plugins: RepeatablePath = None,
    overwrite: bool = False,
) -> "EvaluationResult":
    """Score a run on one split of a cohort, and write its metrics, predictions and report.

    Under a launcher such as torchrun, every rank must call this, and every rank gets the result.

    Args:
        run: The run's directory, or a list of runs to score as one ensemble.
        split: The split to score, or "all" for every patient of another cohort.
        data: The directory or URL of the cohort to score. Defaults to the training cohort.
        external: Whether to report the results on `data` as an external validation.
        baseline: The kept columns of the clinical baseline, or "none". Defaults to all of them.
        training_data: The new locations of training cohorts that have moved.
        weights: The weights to use. Defaults to "best" if the run was validated, else "last".
        out: The output directory. Defaults to RUN/eval/SPLIT, with the prefix `COHORT-` for another
            cohort, and the suffix `-last` for the last weights of a run that has best weights.
        report: Whether to also write report.html and images.html.
        plugins: The modules or `.py` files to import, which register the run's custom components.
        overwrite: Whether to replace files that this function did not write, other than inputs.

    Returns:
        The metrics, the predictions and the output directory.

    Raises:
        TrajdistError: If the cohort does not suit the model or overlaps its training data, or a
            plugin that the model needs is not imported.
    """
    run_directories, options = parse_evaluation_arguments(
        run, split, data, training_data, weights, external, baseline
    )
    with suspend_garbage_collection():
        from trajdist.evaluation.evaluate import evaluate_runs

    import_plugins(to_strings(plugins))
    return _run_on_all_ranks(
        lambda device: evaluate_runs(
            run_directories, device, options, to_path(out), report, overwrite
        )
    )


@validate_api_call
def compare(
    runs: Sequence[PathArgument],
    *,
    split: ScoredSplitName = "test",
    data: PathArgument | None = None,
    population: PopulationName = "all",
    training_data: RepeatablePath = None,
    weights: WeightsName | None = None,
    out: PathArgument | None = None,
    plugins: RepeatablePath = None,
    overwrite: bool = False,
) -> "ComparisonResult":
    """Compare runs on the same patients, and write comparison.json and comparison.html.

    Under a launcher such as torchrun, every rank must call this, and every rank gets the result.

    Args:
        runs: The runs' directories. The first is the reference.
        split: The split to score, or "all" for every patient of another cohort.
        data: The directory or URL of the cohort to score. Defaults to the first run's.
        population: The samples to compare on: all, each series' first, or whole histories.
        training_data: The new locations of training cohorts that have moved.
        weights: The weights to use. Defaults to "best" if a run was validated, else "last".
        out: The output directory. Defaults to eval/compare-HASH in the first run.
        plugins: The modules or `.py` files to import, which register the runs' custom components.
        overwrite: Whether to replace files that this function did not write.

    Returns:
        Each run's metrics and the paired differences, and the output directory.

    Raises:
        TrajdistError: If the runs predict different labels, or a run may not be scored on the
            patients.
    """
    run_directories, options = parse_evaluation_arguments(runs, split, data, training_data, weights)
    with suspend_garbage_collection():
        from trajdist.evaluation.compare import compare_runs

    import_plugins(to_strings(plugins))
    return _run_on_all_ranks(
        lambda device: compare_runs(
            run_directories, device, options, population, to_path(out), overwrite
        )
    )


def parse_evaluation_arguments(
    runs: RepeatablePath,
    split: str,
    data: PathArgument | None,
    training_data: RepeatablePath,
    weights: str | None,
    external: bool = False,
    baseline: RepeatableString = None,
) -> "tuple[list[RunDirectory], EvaluationOptions]":
    """Convert the arguments that select the runs and the patients.

    Raises:
        TrajdistError: If there is no run, or an option needs `data`.
    """
    run_paths = to_run_paths(runs)
    if not data and (external or split == "all"):
        option = "--external" if external else "--split all"
        raise TrajdistError(f"{option} requires --data, with a cohort that did not train the model")
    with suspend_garbage_collection():
        from trajdist.artifacts.run_directory import RunDirectory
        from trajdist.evaluation.setup import EvaluationOptions

    options = EvaluationOptions(
        split=split,
        cohort_location=to_location(data) if data else None,
        weights_name=weights,
        training_cohort_locations=list(map(to_location, to_strings(training_data))),
        is_external=external,
        baseline_columns=to_strings(baseline),
    )
    return list(map(RunDirectory, run_paths)), options


def _run_on_all_ranks[Result](function: "Callable[[torch.device], Result | None]") -> Result:
    """Call `function` with each rank's device, and return the main rank's result on every rank."""
    with suspend_garbage_collection():
        from trajdist.distributed import collectives
        from trajdist.distributed.failures import translate_runtime_errors
        from trajdist.distributed.runtime import open_runtime

    with preserve_process_state(), open_runtime() as runtime:
        main_rank_result = function(runtime.device)
    # `open_runtime` has waited for rank 0's report, during which a broadcast could time out.
    with translate_runtime_errors():
        result = collectives.run_on_main_and_broadcast(lambda: main_rank_result)
    assert result is not None
    return result
