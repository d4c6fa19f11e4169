"""The maximum mean discrepancy (MMD) between two sets of embeddings that are spread over ranks.

The squared MMD is ‖(1/N) Σ φ(x) − (1/M) Σ φ(y)‖², for a feature map φ. It is not a mean over
samples, so the average of per-rank values is a different, larger loss that depends on the number of
ranks. The sums and counts are additive, so they are reduced over ranks before the division.
"""

import math
from functools import cache
from typing import Literal, override

import numpy as np
import torch
from torch import Tensor, nn

from trajdist.data.rng import RandomStream, sample_uniform
from trajdist.distributed.collectives import all_reduce_sums
from trajdist.errors import TrajdistError

FOURIER_FREQUENCY_COUNT = 1024


class GlobalMMD(nn.Module):
    """The squared MMD between the embeddings x and y of all ranks, for any training loop.

    Every rank gets the same scalar. Once DDP has averaged the ranks' gradients, they equal the
    gradient of one process on the concatenated batch, up to fp32 rounding. Do not scale the result
    by the world size. Without a process group, it is the MMD of the local batch.

    ```python
    mmd = GlobalMMD()
    x, y = ddp_model(batch)
    loss = task_loss + 0.5 * mmd(x, y)
    loss.backward()
    ```

    Each call issues one all-reduce on the default process group, so every rank must make it. A rank
    without samples passes its model's output for an empty batch, or masks a placeholder row, so
    that its backward pass still reaches DDP. The backward pass adds no collective. With gradient
    accumulation, each call is the MMD of one micro-batch, and not of the whole step.

    The module has no parameters or buffers. It computes in fp32, including under autocast, and does
    not normalize the embeddings.

    Args:
        kernel: "linear" gives the squared distance between the two means. "gaussian" approximates
            the kernel exp(−‖x − y‖² / (2 bandwidth²)) with 1,024 random Fourier frequencies, which
            are the same on every rank and in every run.
        bandwidth: The width of the Gaussian kernel. The linear kernel ignores it.

    Raises:
        TrajdistError: If `kernel` is unknown, or `bandwidth` is not positive and finite.
    """

    def __init__(
        self, kernel: Literal["linear", "gaussian"] = "linear", bandwidth: float = 1.0
    ) -> None:
        super().__init__()
        if kernel not in ("linear", "gaussian"):
            raise TrajdistError(f"kernel must be 'linear' or 'gaussian', but is {kernel!r}")
        if not 0 < bandwidth < math.inf:
            raise TrajdistError(f"bandwidth must be positive and finite, but is {bandwidth}")
        self.kernel = kernel
        self.bandwidth = bandwidth

    def forward(
        self, x: Tensor, y: Tensor, x_mask: Tensor | None = None, y_mask: Tensor | None = None
    ) -> Tensor:
        """Return the squared MMD as an fp32 scalar, or 0 if x or y is empty on every rank.

        Args:
            x: This rank's embeddings [n, dim] of the first set. n can be 0, and can differ by rank.
            y: This rank's embeddings [m, dim] of the second set. The same holds for m.
            x_mask: bool [n], false for the rows of `x` to ignore. They may hold NaN.
            y_mask: bool [m], the same for `y`.

        Raises:
            TrajdistError: If a shape, or the dtype of a mask, is not as described.
        """
        if x.ndim != 2 or y.ndim != 2 or x.shape[1] != y.shape[1]:
            raise TrajdistError(
                "x and y must have the shapes [n, dim] and [m, dim], but have "
                f"{list(x.shape)} and {list(y.shape)}"
            )
        with torch.autocast(x.device.type, enabled=False):
            sums = self._compute_local_sums("x", x, x_mask)
            sums |= self._compute_local_sums("y", y, y_mask)
            return compute_squared_mmd(all_reduce_sums(sums))

    @override
    def extra_repr(self) -> str:
        return f"kernel={self.kernel!r}, bandwidth={self.bandwidth}"

    def _compute_local_sums(
        self, key: str, embeddings: Tensor, mask: Tensor | None
    ) -> dict[str, Tensor]:
        """Sum the features of the rows where `mask` is true, as one group of the set `key`."""
        row_count = embeddings.shape[0]
        if mask is None:
            mask = embeddings.new_ones(row_count, dtype=torch.bool)
        elif mask.dtype != torch.bool or mask.shape != (row_count,):
            raise TrajdistError(
                f"{key}_mask must be a bool tensor of shape [{row_count}], but is {mask.dtype} of "
                f"shape {list(mask.shape)}"
            )
        # Multiplying by the mask would not remove NaN from an ignored row.
        features = embeddings.float().where(mask[:, None], 0)
        if self.kernel == "gaussian":
            features = compute_fourier_features(features, self.bandwidth)
        return compute_feature_sums(key, features, mask[None].float())


def compute_feature_sums(key: str, features: Tensor, membership: Tensor) -> dict[str, Tensor]:
    """Sum this rank's features of one set within each group.

    Args:
        key: The name of the set, "x" or "y".
        features: [n, width], the feature map of each embedding.
        membership: float [groups, n], 1 where a row is in a group. It is 0 for padding.

    Returns:
        The sums [groups, width] under `key`, and the counts [groups, 1] under `{key}_count`.
    """
    return {key: membership @ features, f"{key}_count": membership.sum(dim=1, keepdim=True)}


def compute_squared_mmd(totals: dict[str, Tensor]) -> Tensor:
    """Return the squared distance between the mean features of the sets "x" and "y".

    Args:
        totals: The results of `compute_feature_sums` for both sets, summed over all ranks.

    Returns:
        A scalar: the mean over the groups in which neither set is empty, or 0 if there is none.
    """
    x_counts = totals["x_count"].detach()
    y_counts = totals["y_count"].detach()
    x_means = totals["x"] / x_counts.clamp(min=1)
    y_means = totals["y"] / y_counts.clamp(min=1)
    has_both_sets = x_counts * y_counts > 0
    return ((x_means - y_means).square() * has_both_sets).sum() / has_both_sets.sum().clamp(min=1)


def compute_fourier_features(embeddings: Tensor, bandwidth: float) -> Tensor:
    """Map embeddings [n, dim] to random Fourier features [n, 2 × FOURIER_FREQUENCY_COUNT].

    The inner product of the features of x and y approximates exp(−‖x − y‖² / (2 bandwidth²)).
    """
    directions = _get_fourier_directions(embeddings.shape[1], embeddings.device)
    angles = embeddings @ directions / bandwidth
    return torch.cat([angles.cos(), angles.sin()], dim=1) / math.sqrt(FOURIER_FREQUENCY_COUNT)


@cache
@torch.inference_mode(False)  # autograd could not use a tensor cached during validation
def _get_fourier_directions(dim: int, device: torch.device) -> Tensor:
    """Return standard normal values [dim, frequencies], the same on every rank and in every run."""
    uniform_values = sample_uniform(
        RandomStream.KERNEL, np.arange(dim)[:, None], np.arange(FOURIER_FREQUENCY_COUNT)
    )
    directions: Tensor = torch.special.ndtri(torch.from_numpy(uniform_values))
    return directions.float().to(device)
