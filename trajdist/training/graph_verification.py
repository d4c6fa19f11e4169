"""Capture each bucket's step, and verify it against the eager step before training uses it.

A step is captured on zeros at one learning rate and progress. It is verified on another batch
with other scalars, so a value that was wrongly recorded in a graph shows as a mismatch.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trajdist.data.batch import Batch, BatchShape, collate_batch
from trajdist.data.buckets import ShapeBuckets
from trajdist.data.planner import BatchPlanner
from trajdist.data.transfer import PackedBatch, pack_batch
from trajdist.distributed import collectives
from trajdist.distributed.ddp import StaticDDPStrategy
from trajdist.objectives.base import AnyObjective
from trajdist.training.cuda_graphs import CapturedStep, GraphBackend
from trajdist.training.gradient_cache import StepOutput, run_train_step, seed_dropout
from trajdist.training.optimizer import set_lr

# Relative errors. The graph and the eager step differ only in the order of atomic additions.
FP32_TOLERANCE, LOW_PRECISION_TOLERANCE = 1e-3, 2e-2
UPDATE_NORM_TOLERANCE = 0.05  # Adam normalises gradients that are only rounding noise
# A gradient bucket's error is relative to its norm, or to this fraction of the total if larger.
MIN_GRADIENT_FRACTION = 1e-2


class StepScalars(NamedTuple):
    """The per-step values that a graph must read from device tensors at each replay."""

    lr_factor: float
    progress: float


CAPTURED_SCALARS, VERIFIED_SCALARS = StepScalars(1.0, 1.0), StepScalars(0.5, 0.01)


class GraphRejectedError(Exception):
    """A capture failed, or disagreed with the eager step, on some rank. Every rank raises it."""


class _StepMeasurement(NamedTuple):
    terms: dict[str, Tensor]
    gradients: list[Tensor]
    update_norm: Tensor


class GraphVerifier:
    """Captures training steps, and compares each with the eager step.

    Args:
        strategy: The strategy whose step is captured.
        objective: The objective being trained.
        progress: The scalar that the graphs read the run's progress from at each replay.
    """

    def __init__(
        self, strategy: StaticDDPStrategy, objective: AnyObjective, progress: Tensor
    ) -> None:
        self.strategy = strategy
        self.objective = objective
        self.progress = progress
        self.backend = GraphBackend()
        self.weights = [parameter.detach() for parameter in strategy.parameters]
        states = strategy.optimizer.state.values()
        self.state_tensors = [
            *self.weights,
            *(tensor for state in states for tensor in state.values()),
        ]
        self.saved_state_tensors = [tensor.clone() for tensor in self.state_tensors]
        is_full_precision = not (objective.use_bf16 or torch.backends.cuda.matmul.allow_tf32)
        self.relative_tolerance = FP32_TOLERANCE if is_full_precision else LOW_PRECISION_TOLERANCE

    def capture_steps(
        self, planner: BatchPlanner, buckets: ShapeBuckets
    ) -> dict[BatchShape, CapturedStep]:
        """Return a verified step for each bucket. Weights and optimizer state are unchanged.

        Raises:
            GraphRejectedError: On every rank, if any capture fails or mismatches on any rank.
        """
        torch.cuda.empty_cache()  # cached blocks cannot move to another stream or to a graph's pool
        with self.backend.select_capture_stream():
            # Largest first, so that the smaller graphs fit in the memory pool's existing blocks.
            return {
                shape: self._capture_step(self._create_batch(planner, buckets, shape))
                for shape in reversed(buckets.padding.shapes)
            }

    def _capture_step(self, example_batch: PackedBatch) -> CapturedStep:
        """Capture a step, and raise `GraphRejectedError` unless it matches the eager step."""
        batch = example_batch.unpack_batch()
        errors: list[str] = []
        expected = self._measure_step(self._run_train_step, batch)  # also warms up for this shape
        self._set_lr_and_progress(CAPTURED_SCALARS)
        try:
            captured_step = CapturedStep(self.backend, self._run_train_step, example_batch)
        except Exception as error:  # a backbone's own code can raise any exception
            errors = [f"the capture failed with {type(error).__name__}: {error}"]
        self._restore_state()
        _raise_if_any_rank_failed(errors)
        actual = self._measure_step(captured_step.replay_graphs, batch)
        _raise_if_any_rank_failed(list(self._find_mismatches(actual, expected)))
        return captured_step

    def _run_train_step(self, batch: Batch) -> StepOutput:
        """Run one step with the side stream enabled. The caller must have seeded dropout."""
        with self.objective.side_stream.enable_stream(self.backend.side_stream):
            return run_train_step(self.strategy, self.objective, batch, self.progress, step=None)

    def _measure_step(
        self, step_function: Callable[[Batch], StepOutput], batch: Batch
    ) -> _StepMeasurement:
        """Run one step with `VERIFIED_SCALARS`, then restore the weights and optimizer state.

        Returns:
            The loss terms, each DDP gradient bucket, and the L2 norm of the weight update.
        """
        self._set_lr_and_progress(VERIFIED_SCALARS)
        seed_dropout(self.objective.config.seed, step=0, micro_batch_index=0)
        for bucket in self.strategy.buckets:
            bucket.gradient.zero_()  # otherwise stale gradients would pass verification
        terms = {name: term.double() for name, term in step_function(batch).terms.items()}
        gradients = [bucket.gradient.clone() for bucket in self.strategy.buckets]
        update = torch._foreach_sub(self.weights, self.saved_state_tensors[: len(self.weights)])
        self._restore_state()
        return _StepMeasurement(terms, gradients, torch.nn.utils.get_total_norm(update))

    def _find_mismatches(
        self, actual: _StepMeasurement, expected: _StepMeasurement
    ) -> Iterator[str]:
        """Yield a message for each term, gradient or update norm that exceeds its tolerance."""
        for name, term in expected.terms.items():
            if not torch.isclose(actual.terms[name], term, self.relative_tolerance, atol=1e-6):
                yield f"{name} is {actual.terms[name]:.6g} in the graph and {term:.6g} eagerly"
        min_norm = MIN_GRADIENT_FRACTION * torch.nn.utils.get_total_norm(expected.gradients)
        for actual_gradient, expected_gradient in zip(
            actual.gradients, expected.gradients, strict=True
        ):
            error = (actual_gradient - expected_gradient).norm()
            norm = expected_gradient.norm().maximum(min_norm)
            if not error <= self.relative_tolerance * norm:
                yield f"the graph's gradient has a relative error of {error / norm:.3g}"
        if not torch.isclose(actual.update_norm, expected.update_norm, UPDATE_NORM_TOLERANCE):
            yield (
                f"the update's norm is {actual.update_norm:.6g} in the graph and "
                f"{expected.update_norm:.6g} eagerly"
            )

    def _set_lr_and_progress(self, scalars: StepScalars) -> None:
        set_lr(self.strategy.optimizer, scalars.lr_factor)
        self.progress.fill_(scalars.progress)

    def _restore_state(self) -> None:
        """Restore the weights and optimizer state saved at construction, and clear gradients."""
        torch._foreach_copy_(self.state_tensors, self.saved_state_tensors)
        self.strategy.discard_gradients()

    def _create_batch(
        self, planner: BatchPlanner, buckets: ShapeBuckets, shape: BatchShape
    ) -> PackedBatch:
        """Build a planned batch of `shape` with random pixels, so that no shard is read."""
        step = buckets.example_steps[shape]
        (plan,) = planner.plan_training_steps([step])
        batch = collate_batch(
            plan, None, extra_random_value_count=self.objective.extra_random_value_count
        )
        dtype = plan.cohort_slices[0].cohort.sample_dtype
        images = torch.from_numpy(np.empty((len(batch.images), *plan.sample_shape), dtype))
        images.random_(256, generator=torch.Generator().manual_seed(step))
        donor_images = images.flip(0) if self.objective.config.align.shuffled else None
        batch = buckets.padding.pad_to_shape(
            batch._replace(images=images, donor_images=donor_images), shape
        )
        return pack_batch(batch).to(self.progress.device)


def _raise_if_any_rank_failed(local_errors: list[str]) -> None:
    """Gather all ranks' errors, and raise the first as `GraphRejectedError` on every rank."""
    for rank, errors in enumerate(collectives.all_gather_objects(local_errors)):
        if errors:
            location = f"on rank {rank}, " if collectives.get_world_size() > 1 else ""
            raise GraphRejectedError(location + errors[0].splitlines()[0])
