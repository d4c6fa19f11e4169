"""Copy a cohort's shards to each node's local disk for the duration of a job."""

import hashlib
import os
import platform
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from trajdist.cohort.reader import Cohort
from trajdist.cohort.storage import CohortStore
from trajdist.distributed import collectives
from trajdist.errors import TrajdistError


@contextmanager
def stage_shards(
    cohorts: Sequence[Cohort], staging_directory: str, run_directory: Path, should_copy: bool
) -> Iterator[None]:
    """Make `cohorts` read their train and val shards from a local copy in this context.

    All ranks must call this function. The copy's name depends on the node and on `run_directory`,
    so a resumed job removes the copy that a killed job left behind.

    Args:
        cohorts: The cohorts whose `shard_store` is redirected.
        staging_directory: The parent of the copy. Environment variables and `~` are expanded.
        run_directory: The directory of the training run.
        should_copy: Whether this rank creates and removes the copy. True for one rank per node.

    Raises:
        TrajdistError: If `staging_directory` does not exist on this node.
    """
    parent_directory = Path(os.path.expandvars(staging_directory)).expanduser()
    if not parent_directory.is_dir():
        raise TrajdistError(
            f"cannot stage the shards: this node has no directory {parent_directory}"
        )
    job_key = f"{platform.node()} {run_directory}".encode()
    copy_directory = parent_directory / f"trajdist-{hashlib.sha256(job_key).hexdigest()[:16]}"
    try:
        if should_copy:
            shutil.rmtree(copy_directory, ignore_errors=True)
            copy_directory.mkdir(mode=0o700)  # the disk may be shared with other users
        for cohort_index, cohort in enumerate(cohorts):
            for shard in cohort.get_split_shards("train", "val"):
                if should_copy:
                    copy_path = copy_directory / str(cohort_index) / shard.name
                    copy_path.parent.mkdir(parents=True, exist_ok=True)
                    cohort.store.copy_file(shard.name, copy_path)
                # With a single barrier after all shards, a long copy would exceed the timeout.
                collectives.barrier()
            cohort.shard_store = CohortStore(copy_directory / str(cohort_index))
        yield
    finally:
        for cohort in cohorts:
            cohort.shard_store = cohort.store
        if should_copy:
            shutil.rmtree(copy_directory, ignore_errors=True)
