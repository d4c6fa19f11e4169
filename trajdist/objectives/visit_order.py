"""The visit-order loss, which needs no labels because disease tends to progress in one direction.

It is a pairwise ranking loss on a severity score, over all pairs of visits within each series.
"""

import torch
from torch import Tensor
from torch.nn import functional

from trajdist.models.pooling import compute_imaged_visit_mask, pool_images
from trajdist.objectives.base import compute_weighted_mean


def compute_order_loss_sums(
    scores: Tensor, visit_indices: Tensor, visit_mask: Tensor
) -> dict[str, Tensor]:
    """Sum this rank's ranking losses, for scores that increase with time and that decrease.

    Args:
        scores: [snapshots], the severity of each image. A visit's score is the mean of its images'.
        visit_indices: For each of the leading snapshots, which are part of a trajectory, the index
            of its visit in the flattened `visit_mask`. The remaining `scores` are ignored.
        visit_mask: bool [m, visits], false for padding.

    Returns:
        "order_losses" [2], the sum for each direction, and "order_pairs", the number of pairs.
    """
    image_count = len(visit_indices)
    uniform_pooling_scores = scores.new_zeros(image_count)
    visit_scores = pool_images(
        scores[:image_count, None], uniform_pooling_scores, visit_indices, visit_mask.numel()
    ).view_as(visit_mask)
    has_image = compute_imaged_visit_mask(visit_indices, visit_mask)
    pair_mask = (has_image[:, :, None] * has_image[:, None, :]).triu(1)  # [m, earlier, later]
    decreases = visit_scores[:, :, None] - visit_scores[:, None, :]
    losses = pair_mask * functional.softplus(torch.stack([decreases, -decreases]))
    return {"order_losses": losses.sum(dim=(1, 2, 3)), "order_pairs": pair_mask.sum()}


def compute_order_loss(totals: dict[str, Tensor]) -> Tensor:
    """Return the mean loss per pair, from `compute_order_loss_sums` summed over all ranks.

    Each step uses the direction with the lower loss, so the result does not depend on which class
    is the positive one.
    """
    return compute_weighted_mean(totals["order_losses"].min(), totals["order_pairs"])
