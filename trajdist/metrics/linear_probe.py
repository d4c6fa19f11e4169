"""A linear probe, which measures how well frozen features predict a task's labels."""

import torch
from torch import Tensor

from trajdist.cohort.target import is_labelled
from trajdist.metrics.predictions import Predictions
from trajdist.tasks.base import Task

# Relative to the summed loss on standardized features. For two classes, scikit-learn's C = 0.01.
L2_PENALTY = 100
MAX_ITERATIONS = 200


@torch.enable_grad()
def run_linear_probe(
    task: Task,
    train_features: Predictions,
    evaluation_features: Predictions,
    l2_penalty: float = L2_PENALTY,
) -> Predictions:
    """Fit a linear model on `train_features`, and apply it to `evaluation_features`.

    Only the labelled training rows are used, and features are standardized by their statistics.

    Args:
        task: The task that defines the loss. Its class weights are ignored.
        train_features: Rows whose `logits` field holds features [n, width].
        evaluation_features: The rows to predict, in the same form.
        l2_penalty: The coefficient of the squared weights.

    Returns:
        `evaluation_features`, with its features replaced by logits [n, task.logit_count].
    """
    train_features = train_features.select_rows(is_labelled(train_features.labels))
    task = task.copy_without_class_weights()
    features = torch.from_numpy(train_features.logits).float()
    labels = torch.from_numpy(train_features.labels)
    mean, std = features.mean(dim=0), features.std(dim=0, correction=0).clamp(min=1e-6)
    features = (features - mean) / std
    weights = torch.zeros(features.shape[1], task.logit_count, requires_grad=True)
    bias = torch.zeros(task.logit_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weights, bias], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        losses, loss_weights = task.compute_losses_and_weights(features @ weights + bias, labels)
        total = ((losses * loss_weights).sum() + l2_penalty * weights.square().sum()) / len(labels)
        total.backward()
        return total.detach()

    optimizer.step(compute_loss)
    standardized = (torch.from_numpy(evaluation_features.logits).float() - mean) / std
    has_label = torch.from_numpy(is_labelled(evaluation_features.labels))
    logits = torch.empty(len(standardized), task.logit_count)
    # Rounding depends on the matrix shape. Post-event rows have blank labels, so multiplying the
    # unlabelled rows separately keeps them from affecting the labelled rows' logits.
    for mask in (has_label, ~has_label):
        logits[mask] = standardized[mask] @ weights + bias
    return evaluation_features._replace(logits=logits.detach().numpy())
