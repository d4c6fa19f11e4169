"""Compare the trajectory branch with and without visit times, on a rate-of-change task.

    python benchmarks/rate_of_change.py

The classes differ only in their rate of progression. The demo's trajectory branch is trained, and
evaluated on the complete histories of the test split.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from sklearn.metrics import roc_auc_score

from trajdist.experiments.demo import DEMO_CONFIG_PATH
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.tasks import sample_progression_rate_series, write_sampled_cohort

PATIENT_COUNT = 1500
IMAGE_SIZE = 32
SEEDS = [0, 1, 2]
MIN_TIME_AWARE_AUROC = 0.85
COMMON_OVERRIDES = [
    f"data.image_size={IMAGE_SIZE}",
    "train.epochs=32",
    # The snapshot branch is not evaluated, so it is as small as possible.
    "snapshot.options={patch_size: 16, embed_dim: 16, depth: 1, num_heads: 1}",
    # These augmentations are sampled per visit, so they would obscure the change between visits.
    *(f"augment.{name}=0" for name in ("zoom", "brightness", "contrast", "gamma")),
]
OVERRIDES_BY_MODEL = {
    "plain": [],
    "time-aware": ["temporal.time_encoding=true", "temporal.time_decay=true"],
}


def run_trajdist(*arguments: object) -> None:
    """Run the trajdist command line on one thread, and discard its stdout."""
    subprocess.run(
        [sys.executable, "-m", "trajdist", *map(str, arguments)],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )


def train_and_evaluate(cohort_directory: Path, model_name: str, seed: int) -> dict[str, object]:
    """Train a model of `OVERRIDES_BY_MODEL`, and return its trajectory branch's test AUROC."""
    run_directory = cohort_directory.with_name(f"{model_name}-{seed}")
    overrides = [f"data.path={cohort_directory}", f"out={run_directory}", f"seed={seed}"]
    overrides += [*COMMON_OVERRIDES, *OVERRIDES_BY_MODEL[model_name]]
    run_trajdist("train", DEMO_CONFIG_PATH, *overrides)
    run_trajdist("evaluate", run_directory)
    metrics = json.loads((run_directory / "eval/test/metrics.json").read_text())
    return {"model": model_name, "auroc": metrics["trajectory"]["auroc"]}


def main() -> None:
    """Print each model's AUROC, and exit with 1 if the time-aware model misses its target."""
    with TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as pool:
        manifest_path = write_sampled_cohort(
            Path(directory), sample_progression_rate_series, PATIENT_COUNT, IMAGE_SIZE, seed=0
        )
        cohort_directory = Path(directory, "cohort")
        pack_cohort(manifest_path, cohort_directory, PackOptions(val=0, test=0.3), IMAGE_SIZE)
        patients = pd.read_csv(manifest_path).groupby("patient")[["label", "time"]].max()
        arms = product(OVERRIDES_BY_MODEL, SEEDS)
        rows = pool.map(lambda arm: train_and_evaluate(cohort_directory, *arm), arms)
        results = pd.DataFrame(rows)
    summary = results.groupby("model")["auroc"].agg(["mean", "min", "max"])
    print(summary.round(3))
    duration_auroc = roc_auc_score(patients["label"], -patients["time"])
    print(f"AUROC of the history's duration alone: {duration_auroc:.3f}")
    sys.exit(bool(summary["mean"]["time-aware"] < MIN_TIME_AWARE_AUROC))


if __name__ == "__main__":
    main()
