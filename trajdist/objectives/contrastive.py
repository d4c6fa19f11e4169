"""A contrastive loss whose negatives span all ranks and exclude images of the same patient."""

import torch
from torch import Tensor

from trajdist.distributed.collectives import gather_rows


def compute_contrastive_losses(
    views: Tensor, patients: Tensor, global_indices: Tensor, gathered_count: int, temperature: float
) -> Tensor:
    """Return the InfoNCE loss [2n] of each local view, whose positive is its image's other view.

    The sum of the losses over ranks has the gradient of the whole loss, although each rank holds
    only its own rows of the similarity matrix. Every rank must call it, since it uses collectives.
    The negatives are the views of other patients, on all ranks.

    Args:
        views: Unit vectors [n, 2, dim].
        patients: [n], the patient ID of each image, or -1 for padding. A padded view is compared
            only with its positive, so its loss and gradient are zero.
        global_indices: [n], each image's row among the `gathered_count` rows of all ranks.
        gathered_count: An exclusive upper bound of `global_indices`, the same on every rank.
        temperature: The divisor of the cosine similarities.
    """

    def gather_views(local_values: Tensor) -> Tensor:
        """Map [n, 2, ...] on each rank to [2 × gathered_count, ...], without gradient."""
        return gather_rows(local_values, global_indices, gathered_count).flatten(0, 1)

    # The offset gives padding the ID 0, which is also the value of an unused gathered row.
    patient_ids = (patients + 1)[:, None].expand(-1, 2)
    views = views * (patient_ids > 0)[:, :, None]
    logits = views.flatten(0, 1) @ gather_views(views).T / temperature  # [2n, 2 × gathered_count]

    view_indices = torch.arange(2, device=views.device)
    positive_indices = (2 * global_indices[:, None] + 1 - view_indices).view(-1, 1)
    local_ids = patient_ids.reshape(-1, 1)
    global_ids = gather_views(patient_ids)
    is_negative = (local_ids != global_ids) & (local_ids > 0) & (global_ids > 0)
    is_candidate = is_negative.scatter(1, positive_indices, True)
    logits = logits.masked_fill(~is_candidate, -torch.inf)
    positive_logits = logits.gather(1, positive_indices)[:, 0]
    log_normalizers = logits.logsumexp(dim=1)

    # A view is also a candidate in the other views' losses. The logits are symmetric, so its own
    # row gives that part of its gradient too. `candidate_terms` adds that gradient and no value.
    global_log_normalizers = gather_views(log_normalizers.view(-1, 2))
    candidate_terms = (logits - global_log_normalizers).exp().sum(dim=1) - positive_logits
    return log_normalizers - positive_logits + (candidate_terms - candidate_terms.detach())
