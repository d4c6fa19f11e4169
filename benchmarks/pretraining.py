"""Evaluate a linear probe on a small ViT before and after pretraining from scratch.

    python benchmarks/pretraining.py            # on a synthetic cohort
    python benchmarks/pretraining.py COHORT [key=value ...]

The probe is fitted on the train split and evaluated on the val split, for each of several seeds.
With COHORT, each seed holds out a different fold.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from trajdist.experiments.demo import DEMO_CONFIG_PATH
from trajdist.ingest.options import PackOptions
from trajdist.ingest.pack import pack_cohort
from trajdist.synthetic.progression import sample_visit_counts, write_synthetic_cohort

PATIENT_COUNT = 1000
IMAGE_SIZE = 64
SEEDS = range(5)
COMMON_OVERRIDES = [
    "train.steps=1000",
    "train.batch_size=32",
    "train.lr=2e-3",
    "validation.every=1000",
]


def pack_synthetic_cohort(directory: Path) -> str:
    """Generate and pack the default cohort in `directory`, and return its location."""
    visit_counts = sample_visit_counts(PATIENT_COUNT, seed=0)
    manifest_path = write_synthetic_cohort(directory, visit_counts, IMAGE_SIZE, seed=0)
    options = PackOptions(val=0.3, test=0)
    return pack_cohort(manifest_path, directory / "cohort", options, IMAGE_SIZE).location


def pretrain_model(run_directory: Path, overrides: list[str]) -> dict[str, float]:
    """Pretrain, and return the probe's AUROC at the first and the last validation."""
    arguments = [str(DEMO_CONFIG_PATH), f"out={run_directory}", *COMMON_OVERRIDES, *overrides]
    subprocess.run(
        [sys.executable, "-m", "trajdist", "pretrain", *arguments],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    aurocs = [record["validation"]["all"]["auroc"] for record in records if "validation" in record]
    initial_auroc, *_, final_auroc = aurocs
    return {"before": initial_auroc, "after": final_auroc, "gain": final_auroc - initial_auroc}


def main(cohort_location: str | None = None, *overrides: str) -> None:
    """Print the mean and range over `SEEDS`, and exit with 1 unless every seed's AUROC improves."""
    with TemporaryDirectory() as directory, ThreadPoolExecutor(os.cpu_count()) as pool:
        data_path = cohort_location or pack_synthetic_cohort(Path(directory))

        def pretrain_with_seed(seed: int) -> dict[str, float]:
            """Pretrain with `seed`, which is also the held-out fold of a user's cohort."""
            fold_overrides = [f"data.fold={seed}"] if cohort_location else []
            run_overrides = [f"data.path={data_path}", f"seed={seed}", *fold_overrides, *overrides]
            return pretrain_model(Path(directory, str(seed)), run_overrides)

        results = pd.DataFrame(pool.map(pretrain_with_seed, SEEDS))
    print(results.agg(["mean", "min", "max"]).round(3))
    sys.exit(bool(results["gain"].min() <= 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
