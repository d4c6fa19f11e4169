"""Find the results that `evaluate` stored for given weights."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import read_model_info
from trajdist.inference.output_formats import read_metrics
from trajdist.utils.files import compute_sha256
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)


def find_evaluations(weights_paths: Sequence[Path]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the directory name and the results of each evaluation of exactly these weights.

    It searches the `eval/` directory beside each file. An evaluation matches if its `members` have
    the same SHA-256 digests, in any order. One without that key is of a single model, and matches
    by the file's name and step.
    """
    digests = set(map(compute_sha256, weights_paths))
    name_and_step = weights_paths[0].name, read_model_info(weights_paths[0]).step
    for run_path in dict.fromkeys(path.parent.resolve() for path in weights_paths):
        for path in sorted(RunDirectory(run_path).evaluation_directory.glob("*/metrics.json")):
            if (results := read_metrics(path)) is None:
                logger.warning(f"the model card omits {path}, which evaluate did not write")
                continue
            if "members" in results:
                is_match = {member["sha256"] for member in results["members"]} == digests
            else:
                is_match = (
                    len(digests) == 1 and (results["weights"], results["step"]) == name_and_step
                )
            if is_match and "by" in results:
                yield path.parent.name, results
