"""One forward pass of an objective, as the module that DDP or DeepSpeed wraps."""

from collections.abc import Sequence

import torch
from torch import nn

from trajdist.data.batch import MicroBatch
from trajdist.data.trajectories import Trajectories, build_empty_trajectories
from trajdist.objectives.base import AnyObjective, Tensors


class ObjectiveModule(nn.Module):
    """A module whose forward pass runs an objective's encoders and then its heads."""

    def __init__(self, objective: AnyObjective) -> None:
        super().__init__()
        self.objective = objective
        self.model = objective.model

    def forward(
        self,
        micro_batch: MicroBatch,
        cached_features: Sequence[Tensors] = (),
        trajectories: Trajectories | None = None,
    ) -> tuple[Tensors, Tensors]:
        """Encode one micro-batch, and apply the heads.

        Args:
            micro_batch: The images to encode.
            cached_features: The features of this rank's remaining micro-batches, which are appended
                to those of `micro_batch`.
            trajectories: The arrangement of all those images. If None, the heads run on empty
                inputs, because DDP and ZeRO expect every pass to use every parameter.

        Returns:
            The features of `micro_batch`, and the outputs of the heads.
        """
        features = self.objective.forward_encoders(micro_batch)
        if trajectories is None:
            head_inputs = tuple(tensor[:0] for tensor in features)
            trajectories = build_empty_trajectories(micro_batch.images.device)
        elif cached_features:
            head_inputs = tuple(map(torch.cat, zip(features, *cached_features, strict=True)))
        else:
            # A copy would be unsafe, since the side stream may still be computing a tensor.
            head_inputs = features
        return features, self.objective.forward_heads(head_inputs, trajectories)
