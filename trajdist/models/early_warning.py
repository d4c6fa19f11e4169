"""The model that predicts a risk at each visit from the images and measurements up to it."""

import torch
from torch import Tensor, nn

from trajdist.models.base import Model
from trajdist.models.branches import TrajectoryBranch, to_embedding
from trajdist.models.pooling import compute_imaged_visit_mask
from trajdist.models.spec import InputScale, ModelSpec


class InputEncoder(nn.Module):
    """A linear embedding of each measurement's standardized value, presence and age.

    Attributes:
        scales: A buffer [4, inputs] with the lower bound, upper bound, mean and standard deviation.
        linear: The map from three features per input to the embedding width.
    """

    scales: Tensor

    def __init__(self, scales: list[InputScale], dim: int) -> None:
        super().__init__()
        statistics = [(scale.lowest, scale.highest, scale.mean, scale.spread) for scale in scales]
        self.register_buffer("scales", torch.tensor(statistics).T.contiguous())
        self.linear = nn.Linear(3 * len(scales), dim)

    def forward(self, values: Tensor, ages: Tensor) -> Tensor:
        """Return embeddings [..., dim].

        Args:
            values: [..., inputs], NaN where a measurement is missing.
            ages: [..., inputs], the time since each value was measured, in median gaps.
        """
        lower_bound, upper_bound, mean, std = self.scales
        # An input that was constant in training has untrained weights, so it counts as missing.
        is_present = ~values.isnan() & (std > 0)
        standardized_values = (values.clamp(lower_bound, upper_bound) - mean) / std
        features = [standardized_values, is_present.float(), ages.log1p()]
        masked_features = torch.cat([feature.where(is_present, 0) for feature in features], dim=-1)
        embeddings: Tensor = self.linear(masked_features)
        return embeddings


class EarlyWarningModel(Model):
    """A causal trajectory branch whose head is applied at every visit.

    Attributes:
        temporal: The trajectory branch.
        inputs: The encoder of the measurements, or None if the model reads only images.
    """

    branch_names = ("temporal",)

    def __init__(self, spec: ModelSpec, download_weights: bool = False) -> None:
        super().__init__(spec)
        assert spec.histories and spec.temporal.causal
        self.early_warning_spec = spec.histories
        self.temporal = TrajectoryBranch(spec, download_weights)
        scales = self.early_warning_spec.inputs
        self.inputs = InputEncoder(scales, spec.dim) if scales else None

    def forward(
        self,
        features: Tensor | None,
        visit_indices: Tensor,
        visit_mask: Tensor,
        times: Tensor,
        inputs: Tensor,
        late_visit_indices: Tensor | None = None,
    ) -> Tensor:
        """Return logits [m, visits, events].

        Args:
            features: The backbone's features [images, width], or None if there is no backbone.
            visit_indices: [images], the index of each image's visit in the flattened `visit_mask`.
            visit_mask: bool [m, visits], false for padding.
            times: [m, visits], the time of each visit in the cohort's unit.
            inputs: [m, visits, 2, inputs], the value and the age of each measurement.
            late_visit_indices: The indices in the flattened `visit_mask` of the visits after each
                trajectory's first `window` visits. If None they are derived from `visit_mask`,
                which synchronizes the host with a GPU.
        """
        trajectory_count = len(visit_mask)
        median_gap = self.spec.median_gap
        if trajectory_count == 0:
            # A placeholder trajectory gives every parameter the gradient that DDP and ZeRO expect.
            visit_mask = visit_mask.new_ones(1, 1)
            times = times.new_zeros(1, 1)
            inputs = times.new_zeros(1, 1, 2, len(self.early_warning_spec.inputs))
        visits = times.new_zeros(*visit_mask.shape, self.spec.dim)
        if features is not None:
            has_image = compute_imaged_visit_mask(visit_indices, visit_mask)[:, :, None]
            visits = has_image * self.temporal.embed_visits(features, visit_indices, visit_mask)
        if self.inputs:
            visits = visits + self.inputs(inputs[:, :, 0], inputs[:, :, 1] / median_gap)
        hidden = self._encode_sliding_windows(
            visits, visit_mask, times / median_gap, late_visit_indices
        )
        logits: Tensor = self.temporal.head(to_embedding(hidden[:trajectory_count]))
        return logits

    def _encode_sliding_windows(
        self, visits: Tensor, visit_mask: Tensor, times: Tensor, late_visit_indices: Tensor | None
    ) -> Tensor:
        """Return the TCN's output [m, visits, dim], each from the last `window` visits up to it.

        `window` is the longest context of training. `times` is in median gaps.
        """
        tcn = self.temporal.tcn
        window = self.early_warning_spec.window
        trajectory_count, max_visit_count = visit_mask.shape
        device = visit_mask.device
        if max_visit_count <= window:
            return tcn.encode_visits(visits, visit_mask, times)[0]
        if late_visit_indices is None:
            is_late = torch.arange(max_visit_count, device=device) >= window
            late_visit_indices = (visit_mask & is_late).flatten().nonzero()[:, 0]

        # The TCN's batch is each trajectory's first window, then one window per late visit.
        window_indices = late_visit_indices[:, None] + torch.arange(1 - window, 1, device=device)
        windows = [
            torch.cat([tensor[:, :window], tensor.flatten(0, 1)[window_indices]])
            for tensor in (visits, visit_mask, times)
        ]
        hidden, _ = tcn.encode_visits(*windows)
        window_ends = hidden[trajectory_count:, -1]
        scattered_ends = visits.flatten(0, 1).index_copy(0, late_visit_indices, window_ends)
        early_hidden = hidden[:trajectory_count]
        late_hidden = scattered_ends.view_as(visits)[:, window:]
        return torch.cat([early_hidden, late_hidden], dim=1)
