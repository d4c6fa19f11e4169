"""Selection of a run's static batch shapes from a sample of its first steps.

The plan is a pure function of the step, so a resumed run chooses the same shapes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trajdist.data.batch import BatchShape, collate_batch
from trajdist.data.padding import PaddingSpec, compute_batch_shape
from trajdist.data.planner import IMAGE_COST, BatchPlanner
from trajdist.distributed import collectives

SAMPLED_STEP_COUNT = 256
BUCKET_COUNT = 12
OVERFLOW_BUCKET_SCALE = 1.25  # the overflow bucket's size, relative to the largest sampled step
MIN_COMPILED_SIZE = 2  # torch.compile specialises on a size of 1


class ShapeBuckets(NamedTuple):
    """The static batch shapes that a run pads to.

    Attributes:
        padding: The shapes, with the other sizes that padding needs.
        example_steps: For each shape, a step whose batch fits that shape on every rank.
        padded_fraction: The fraction of sampled steps that fit a shape. The others are too large.
    """

    padding: PaddingSpec
    example_steps: dict[BatchShape, int]
    padded_fraction: float


def choose_buckets(planner: BatchPlanner, max_image_count: int | None) -> ShapeBuckets | None:
    """Choose static batch shapes, or return None if every sampled step is too large.

    The steps are sorted by cost and split into the consecutive groups that minimize the padded
    cost. Each bucket is the smallest shape that fits its group. This is a collective operation.

    The sample is the first `SAMPLED_STEP_COUNT` steps, and every rank gets the same result. An
    overflow bucket, up to `OVERFLOW_BUCKET_SCALE` times the largest step, is added.

    Args:
        planner: The run's planner on this rank.
        max_image_count: The maximum number of images per rank in a padded step, or None.
    """
    window_length = planner.config.data.max_visits
    plans = list(planner.plan_training_steps(range(min(planner.total_steps, SAMPLED_STEP_COUNT))))
    local_sizes = [compute_batch_shape(collate_batch(plan, None), window_length) for plan in plans]
    sizes: NDArray[np.int64] = np.max(collectives.all_gather_objects(np.array(local_sizes)), axis=0)
    image_limit = max_image_count or np.inf
    steps = [step for step, row in enumerate(sizes) if BatchShape(*row).image_count <= image_limit]
    if not steps:
        return None
    sizes = sizes[steps]
    cost_order = np.argsort([_estimate_cost(BatchShape(*row)) for row in sizes], kind="stable")

    max_shape = BatchShape(*sizes.max(axis=0).tolist())
    scale = min(OVERFLOW_BUCKET_SCALE, image_limit / max(max_shape.image_count, 1))
    overflow_shape = BatchShape(*(int(max(scale, 1) * size) for size in max_shape))
    overflow_shape = overflow_shape._replace(trajectory_length=max_shape.trajectory_length)
    example_steps = {overflow_shape: steps[cost_order[-1]]}
    min_sizes = np.minimum(max_shape, MIN_COMPILED_SIZE)
    for group in np.split(cost_order, _find_group_boundaries(sizes[cost_order])):
        group_sizes = sizes[group].max(axis=0)
        shape = np.maximum(group_sizes, min_sizes)
        example_steps[BatchShape(*shape.tolist())] = steps[group[-1]]

    shapes: Sequence[BatchShape] = sorted(example_steps, key=_estimate_cost)
    max_row_count = max(plans[step].rank_row_counts.sum() for step in steps)
    gathered_row_count = int(OVERFLOW_BUCKET_SCALE * max_row_count) + 1
    padding = PaddingSpec(shapes, window_length, gathered_row_count)
    return ShapeBuckets(padding, example_steps, padded_fraction=len(steps) / len(plans))


def _find_group_boundaries(sizes: NDArray[np.int64]) -> list[int]:
    """Return the `np.split` indices that minimize the padded cost, by dynamic programming.

    `sizes` has one `BatchShape` per row, sorted by cost. There are at most `BUCKET_COUNT` groups.
    """
    step_count = len(sizes)
    group_costs = np.full((step_count + 1, step_count + 1), np.inf)  # by start and end
    np.fill_diagonal(group_costs, 0)
    for start in range(step_count):
        costs = _estimate_cost(BatchShape(*np.maximum.accumulate(sizes[start:]).T))
        group_costs[start, start + 1 :] = costs * np.arange(1, step_count - start + 1)
    best_costs, best_starts = group_costs[0], []
    for _ in range(BUCKET_COUNT - 1):
        totals = best_costs[:, None] + group_costs
        best_costs = totals.min(axis=0)
        best_starts.append(totals.argmin(axis=0))
    boundaries = [step_count]
    for starts in reversed(best_starts):
        boundaries.append(int(starts[boundaries[-1]]))
    return sorted(set(boundaries) - {0, step_count})


def _estimate_cost(shape: BatchShape) -> int:
    """Estimate the compute cost of `shape`, in units of one visit.

    A snapshot counts double, which is the cost of a ViT-S relative to a ResNet-18.
    """
    trajectory_image_count = shape.trajectory_only_image_count + shape.trajectory_snapshot_count
    image_cost = IMAGE_COST * (2 * shape.snapshot_count + trajectory_image_count)
    return image_cost + shape.trajectory_count * shape.trajectory_length + shape.late_visit_count
