"""Planning of the rows that each rank loads in each step, from the cohort indexes alone.

A step's patients are balanced across ranks, so that no rank waits long for another.
"""

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trajdist.cohort.index import CohortIndex, IntArray
from trajdist.cohort.reader import Cohort
from trajdist.config.schema import Config
from trajdist.data import windows
from trajdist.data.bags import resolve_max_visit_images, sample_visit_images
from trajdist.data.mixture import TrainingData
from trajdist.data.sampler import ShuffledControlMapping
from trajdist.data.windows import RowSelection

CPU_SCORING_BATCH_SIZE = 32  # both images per micro-batch and patients per batch
SCORING_ROWS_PER_RANK = 1024
MAX_PRELOADED_SCORING_ROWS = 2048  # a rank streams the images of a larger batch
ESTIMATION_STEP_COUNT = 20
IMAGE_COST = 100  # the cost of a row with an image, relative to one with only measurements


class CohortSlice(NamedTuple):
    """The rows that a batch takes from one epoch of one cohort.

    Attributes:
        cohort: The cohort.
        selection: The rows, with their trajectory membership and labels.
        provides_snapshots: Whether the snapshot branch encodes these images.
        augmentation_key: The seed and epoch of the augmentation, or None in scoring.
        source_index: The cohort's index in `TrainingData.sources`.
        donor_mapping: The source of replacement images, if the run is a shuffled control.
        is_self_paired: Whether each visit is a trajectory of its own, for that control.
    """

    cohort: Cohort
    selection: RowSelection
    provides_snapshots: bool = True
    augmentation_key: tuple[int, int] | None = None
    source_index: int = 0
    donor_mapping: ShuffledControlMapping | None = None
    is_self_paired: bool = False


class ImageCounts(NamedTuple):
    """The number of images that each backbone encodes in a step, over all ranks."""

    snapshot_count: int
    trajectory_image_count: int
    trajectory_only_image_count: int = 0


class BatchPlan(NamedTuple):
    """The rows that one rank loads for one step, and their split into micro-batches.

    Attributes:
        cohort_slices: This rank's rows.
        rank_row_counts: The number of rows of every rank.
        row_offset: The total number of rows of all lower ranks.
        micro_batch_size: The maximum number of images in one forward pass.
        micro_batch_count: The number of forward passes. ZeRO hangs unless all ranks agree on it.
        image_counts: The number of images on all ranks, by backbone.
        pools_visits: Whether a snapshot is a visit instead of an image.
        streams_images: Whether the batch is built without pixels, which are read by micro-batch.
    """

    cohort_slices: list[CohortSlice]
    rank_row_counts: IntArray
    row_offset: int
    micro_batch_size: int
    micro_batch_count: int
    image_counts: ImageCounts
    pools_visits: bool = False
    streams_images: bool = False

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """The shape of one row of the batch, with the most channels of any of its cohorts."""
        return max(cohort_slice.cohort.sample_shape for cohort_slice in self.cohort_slices)


class BatchPlanner:
    """The planner of one rank's training batches. Epochs are those of the main cohort."""

    def __init__(
        self, training_data: TrainingData, config: Config, rank: int, world_size: int
    ) -> None:
        self.config, self.rank, self.world_size = config, rank, world_size
        self.micro_batch_size = config.train.micro_batch  # if None, `TrainModule` may set it
        self.sources = training_data.sources
        is_shuffled = config.align.shuffled
        self.donor_mappings = [
            ShuffledControlMapping(cohort, sampler.patients, seed) if is_shuffled else None
            for cohort, _, seed, sampler in self.sources
        ]
        self.steps_per_epoch = training_data.steps_per_epoch
        self.total_steps = config.train.compute_total_steps(self.steps_per_epoch)

    def plan_training_steps(self, steps: Sequence[int]) -> Iterator[BatchPlan]:
        """Yield this rank's plan for each of the zero-based `steps`."""
        max_visits, pools_visits = self.config.data.max_visits, self.config.snapshot.unit == "visit"
        max_images = resolve_max_visit_images(self.config, self.sources[0].cohort)
        for step in steps:
            cohort_slices = []
            for source_index, (cohort, usage, seed, sampler) in enumerate(self.sources):
                for epoch, patients in sampler.get_step_patients(step).items():
                    selection = windows.select_training_rows(
                        cohort, patients, max_visits, seed, epoch, usage
                    )
                    if max_images:
                        mask = sample_visit_images(cohort, selection.rows, max_images, seed, epoch)
                        selection = selection.select_rows(mask)
                    cohort_slice = _build_cohort_slice(cohort, selection, usage)._replace(
                        augmentation_key=(seed, epoch),
                        source_index=source_index,
                        donor_mapping=self.donor_mappings[source_index],
                        is_self_paired=self.config.align.self_paired,
                    )
                    cohort_slices.append(cohort_slice)
            plan = _build_rank_plan(
                cohort_slices, self.rank, self.world_size, self.micro_batch_size
            )
            yield plan._replace(pools_visits=pools_visits)

    def estimate_mean_micro_batch_size(self) -> int:
        """Estimate the mean image count of a rank's first micro-batch.

        It averages the larger of the two backbones' counts over the first `ESTIMATION_STEP_COUNT`
        steps.
        """
        plans = self.plan_training_steps(range(ESTIMATION_STEP_COUNT))
        image_count = int(np.mean([max(plan.image_counts) for plan in plans]) / self.world_size)
        return min(image_count, self.micro_batch_size or image_count)

    def estimate_rank_utilization(self) -> float:
        """Estimate the ratio of the mean to the maximum rows per rank, from the first steps."""
        plans = self.plan_training_steps(range(ESTIMATION_STEP_COUNT))
        row_counts = np.array([plan.rank_row_counts for plan in plans])
        return float(row_counts.mean(axis=1).sum() / row_counts.max(axis=1).sum().clip(min=1))


def assign_ranks(patient_costs: IntArray, world_size: int) -> IntArray:
    """Return each patient's rank, assigning the costliest first to the least loaded rank."""
    load_heap = [(0, rank) for rank in range(world_size)]
    rank_by_patient = np.empty(len(patient_costs), dtype=np.int64)
    costs = patient_costs.tolist()
    for patient in np.argsort(-patient_costs, kind="stable").tolist():
        load, rank = load_heap[0]
        rank_by_patient[patient] = rank
        heapq.heapreplace(load_heap, (load + costs[patient], rank))
    return rank_by_patient


def split_scoring_groups(
    cohort: CohortIndex,
    patients: IntArray,
    world_size: int,
    max_patients: int = CPU_SCORING_BATCH_SIZE,
    pools_visits: bool = False,
) -> list[IntArray]:
    """Split `patients` into consecutive groups, each of which all ranks score as one batch.

    A group has up to `max_patients` per rank, and fewer where histories are long, to bound memory.
    Post-event rows are not counted, because `plan_scoring_batches` batches them separately.
    With `pools_visits`, a group has at least one patient per rank, however large their visits are.
    """
    row_counts = cohort.patient_row_offsets[patients + 1] - cohort.patient_row_offsets[patients]
    if cohort.time_to_event is not None:
        pre_event_patients = cohort.patient_indices[cohort.time_to_event > 0]
        row_counts = np.bincount(pre_event_patients, minlength=len(cohort.split_indices))[patients]
    costs = np.maximum(row_counts, SCORING_ROWS_PER_RANK // max_patients) * (row_counts > 0)
    if pools_visits:
        costs = costs.clip(max=SCORING_ROWS_PER_RANK)
    group_indices = (costs.cumsum() - costs) // (SCORING_ROWS_PER_RANK * world_size)
    return np.split(patients, np.flatnonzero(np.diff(group_indices)) + 1)


def plan_scoring_batches(
    cohort: Cohort,
    config: Config,
    usage: windows.RowUsage,
    rank: int,
    world_size: int,
    default_micro_batch_size: int,
    patient_groups: Sequence[IntArray],
) -> Iterator[BatchPlan]:
    """Yield a plan for each patient group's pre-event rows, then plans for all post-event rows.

    Rounding depends on a batch's shape, so a post-event image would alter the other predictions.
    `default_micro_batch_size` applies if `train.micro_batch` is unset.
    """
    micro_batch_size = config.train.micro_batch or default_micro_batch_size
    pools_visits = config.snapshot.unit == "visit"

    def build_plan(selection: RowSelection) -> BatchPlan:
        cohort_slice = _build_cohort_slice(cohort, selection, usage)
        plan = _build_rank_plan([cohort_slice], rank, world_size, micro_batch_size)
        streams_images = int(plan.rank_row_counts[rank]) > MAX_PRELOADED_SCORING_ROWS
        return plan._replace(pools_visits=pools_visits, streams_images=streams_images)

    post_event_selections = []
    for patients in patient_groups:
        selection = windows.select_scoring_rows(cohort, patients, config.data.max_visits, usage)
        is_pre_event = cohort.is_before_event(selection.rows)
        post_event_selections.append(selection.select_rows(~is_pre_event))
        yield build_plan(selection.select_rows(is_pre_event))
    for selection in post_event_selections:
        indices, batch_size = np.arange(len(selection.rows)), SCORING_ROWS_PER_RANK * world_size
        if pools_visits:  # a visit must not be split
            batch_size = max(len(indices), 1)
        for start in indices[::batch_size]:
            yield build_plan(selection.select_rows(indices[start : start + batch_size]))


def _build_cohort_slice(
    cohort: Cohort, selection: RowSelection, usage: windows.RowUsage
) -> CohortSlice:
    """Build the slice of `selection` for `usage`. "snapshots" drops the rows without an image."""
    if usage == "snapshots":
        selection = selection.select_rows(cohort.has_image(selection.rows))
    return CohortSlice(cohort, selection, provides_snapshots=usage in ("both", "snapshots"))


def _build_rank_plan(
    cohort_slices: list[CohortSlice], rank: int, world_size: int, micro_batch_size: int | None
) -> BatchPlan:
    """Balance a whole step's `cohort_slices` across ranks, and return the plan of `rank`.

    With `micro_batch_size` None, every rank runs a single micro-batch.
    """
    patient_row_counts, image_masks, snapshot_masks, trajectory_masks = [], [], [], []
    for cohort_slice in cohort_slices:
        cohort, rows = cohort_slice.cohort, cohort_slice.selection.rows
        patient_row_counts.append(np.unique(cohort.patient_indices[rows], return_counts=True)[1])
        image_masks.append(cohort.has_image(rows))
        snapshot_masks.append(np.full(len(rows), cohort_slice.provides_snapshots))
        trajectory_masks.append(cohort_slice.selection.in_trajectory)
    row_counts, has_image = np.concatenate(patient_row_counts), np.concatenate(image_masks)

    patient_by_row = np.repeat(np.arange(len(row_counts)), row_counts)
    costs = np.bincount(patient_by_row, np.where(has_image, IMAGE_COST, 1)).astype(np.int64)
    rank_by_row = assign_ranks(costs, world_size)[patient_by_row]
    rank_row_counts = np.bincount(rank_by_row, minlength=world_size)
    slice_ends = np.cumsum([len(mask) for mask in image_masks])
    local_masks = np.split(rank_by_row == rank, slice_ends[:-1])
    local_slices = [
        cohort_slice._replace(selection=cohort_slice.selection.select_rows(mask))
        for cohort_slice, mask in zip(cohort_slices, local_masks, strict=True)
    ]

    is_snapshot = has_image & np.concatenate(snapshot_masks)
    is_trajectory_image = has_image & np.concatenate(trajectory_masks)
    max_image_count = int(np.bincount(rank_by_row[has_image]).max(initial=1))
    micro_batch_size = micro_batch_size or max_image_count
    return BatchPlan(
        cohort_slices=local_slices,
        rank_row_counts=rank_row_counts,
        row_offset=int(rank_row_counts[:rank].sum()),
        micro_batch_size=micro_batch_size,
        micro_batch_count=-(-max_image_count // micro_batch_size),
        image_counts=ImageCounts(
            snapshot_count=int(is_snapshot.sum()),
            trajectory_image_count=int(is_trajectory_image.sum()),
            trajectory_only_image_count=int((is_trajectory_image & ~is_snapshot).sum()),
        ),
    )
