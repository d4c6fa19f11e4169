"""One optimizer step, whose gradient does not depend on the number of micro-batches.

The loss is not a sum over micro-batches, because its means span all of them. So a step has three
phases:

1. Encode every micro-batch but the first without gradient, and cache the features.
2. Run the first micro-batch and the cached features through the loss, and backpropagate.
3. Encode the other micro-batches again, and backpropagate the gradient of their cached features.

A step with one micro-batch has only phase 2. A step with frozen encoders skips phase 3.
"""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from trajdist.data.batch import Batch
from trajdist.data.rng import RandomStream, sample_uniform
from trajdist.distributed import collectives
from trajdist.distributed.strategy import Strategy
from trajdist.objectives.base import AnyObjective, Tensors


class StepOutput(NamedTuple):
    """The detached results of a training step.

    Attributes:
        terms: The objective's loss terms, and "grad_norm", the gradient's norm before clipping.
        outputs: The outputs of the objective's `forward_heads`.
    """

    terms: dict[str, Tensor]
    outputs: Tensors


def run_train_step(
    strategy: Strategy,
    objective: AnyObjective,
    batch: Batch,
    progress: Tensor,
    step: int | None,
) -> StepOutput:
    """Run the forward and backward passes on `batch`, and update the weights.

    Args:
        strategy: Wraps the model, and reduces and applies its gradients.
        objective: Computes the loss terms.
        batch: This rank's part of the step.
        progress: A scalar, the fraction of the run's steps up to and including this one.
        step: The key of the dropout masks. None means that the caller has seeded them, since a
            generator cannot be seeded during a capture. `batch` must then be one micro-batch.
    """

    def seed_micro_batch(index: int) -> None:
        if step is not None:
            seed_dropout(objective.config.seed, step, index)

    first_micro_batch, *other_micro_batches = batch.split_micro_batches()

    feature_cache = []
    with torch.no_grad():
        for index, micro_batch in enumerate(other_micro_batches, 1):
            seed_micro_batch(index)
            features, _ = strategy.wrapped_module(micro_batch)
            feature_cache.append(tuple(tensor.detach().requires_grad_() for tensor in features))

    recomputed_pairs = []
    if objective.has_trainable_encoders:
        recomputed_pairs = list(zip(other_micro_batches, feature_cache, strict=True))

    with strategy.accumulate_gradients(is_last_micro_batch=not recomputed_pairs):
        seed_micro_batch(0)
        _, outputs = strategy.wrapped_module(first_micro_batch, feature_cache, batch.trajectories)
        terms = objective.compute_losses(outputs, batch, progress)
        # Strategies check only the gradient, so the factor makes it NaN if the loss is not finite.
        strategy.backward(terms["loss"] * (1 + 0 * terms["loss"].detach()))

    for index, (micro_batch, cached_features) in enumerate(recomputed_pairs, 1):
        with strategy.accumulate_gradients(is_last_micro_batch=index == len(other_micro_batches)):
            seed_micro_batch(index)
            features, empty_outputs = strategy.wrapped_module(micro_batch)
            strategy.backward(_compute_surrogate_loss(features, cached_features, empty_outputs))

    terms = {name: term.detach() for name, term in terms.items()}
    terms["grad_norm"] = strategy.update_weights()
    return StepOutput(terms, type(outputs)._make(output.detach() for output in outputs))


def _compute_surrogate_loss(
    features: Tensors, cached_features: Tensors, empty_outputs: Tensors
) -> Tensor:
    """Return a scalar whose gradient is the loss's for the encoders, and zero for the heads.

    Args:
        features: The recomputed features of a micro-batch.
        cached_features: The same features as leaves, whose `grad` is the loss's gradient.
        empty_outputs: The heads' outputs for no rows, which give their parameters a gradient.
    """
    gradients = [cast(Tensor, leaf.grad) for leaf in cached_features]
    products = [feature * gradient for feature, gradient in zip(features, gradients, strict=True)]
    return torch.stack([tensor.sum() for tensor in [*products, *empty_outputs]]).sum()


def seed_dropout(seed: int, step: int, micro_batch_index: int) -> None:
    """Seed PyTorch's generators, so that a recomputed pass or a resumed run has the same masks.

    The generators' seed is derived from the three arguments and this process's rank.
    """
    rank = collectives.get_rank()
    random_value = sample_uniform(RandomStream.DROPOUT, seed, step, rank, micro_batch_index).item()
    generator_seed = int(random_value * 2**53)
    torch.default_generator.manual_seed(generator_seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(generator_seed)
