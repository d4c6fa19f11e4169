"""Discrete hazard models, which the ordinal and survival tasks share.

A sample passes through a sequence of stages. Each logit is the log-odds that its event occurs in
one stage, given that it has survived all earlier stages.
"""

import torch
from torch import Tensor
from torch.nn import functional


def compute_hazard_loss(logits: Tensor, survived_counts: Tensor, has_event: Tensor) -> Tensor:
    """Return the negative log-likelihood [n] of each sample.

    Args:
        logits: [n, stages].
        survived_counts: [n], the number of stages that each sample survived.
        has_event: bool [n], whether the event occurred in the next stage. Otherwise the sample is
            censored there.
    """
    stages = torch.arange(logits.shape[1], device=logits.device)
    is_event_stage = (stages == survived_counts[:, None]) & has_event[:, None]
    is_observed = is_event_stage | (stages < survived_counts[:, None])
    targets = is_event_stage.float()
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (losses * is_observed).sum(dim=1)


def compute_log_survival(logits: Tensor) -> Tensor:
    """Return the log-probability [n, stages] of surviving each stage and all earlier ones."""
    return functional.logsigmoid(-logits).cumsum(dim=1)
