"""A plain DDP loop on two gloo ranks, which saves each rank's losses and gradients.

Usage: python -m tests.objectives.global_mmd_ranks OUTPUT_DIRECTORY
"""

import sys
from datetime import timedelta
from itertools import product
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trajdist.objectives.global_mmd import GlobalMMD, _get_fourier_directions

WORLD_SIZE = 2
BANDWIDTH = 0.7
KERNELS = ["linear", "gaussian"]
# For each step, the row counts of x on each rank and those of y on each rank.
SHARD_SIZES = {
    "even": ([4, 4], [3, 3]),
    "uneven": ([7, 1], [2, 4]),
    "one_rank_empty": ([8, 0], [6, 0]),
    "one_set_per_rank": ([8, 0], [0, 6]),
}


class TwoEncoderModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.x_encoder = nn.Linear(3, 5)
        self.y_encoder = nn.Linear(3, 5)

    def forward(self, x_inputs, y_inputs):
        return self.x_encoder(x_inputs).tanh(), self.y_encoder(y_inputs).tanh()


def sample_global_batch():
    return torch.randn(14, 3, generator=torch.Generator().manual_seed(1)).split([8, 6])


def compute_reference_mmd(x, y, kernel, bandwidth=BANDWIDTH):
    """Compute the MMD in float64 from pairwise kernel values, with no feature map."""

    def compute_mean_kernel(first, second):
        first, second = first.double(), second.double()
        if kernel == "linear":
            return (first @ second.T).mean()
        directions = _get_fourier_directions(first.shape[1], first.device).double()
        return ((first[:, None] - second) @ directions / bandwidth).cos().mean()

    if len(x) == 0 or len(y) == 0:
        return 0 * (x.sum() + y.sum())
    return compute_mean_kernel(x, x) + compute_mean_kernel(y, y) - 2 * compute_mean_kernel(x, y)


def run_backward(model, loss):
    """Return the loss and the flattened gradient."""
    model.zero_grad()
    loss.backward()
    return loss.detach(), torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def run_rank(rank, output_directory):
    dist.init_process_group(
        "gloo",
        init_method=(output_directory / "store").as_uri(),
        rank=rank,
        world_size=WORLD_SIZE,
        timeout=timedelta(seconds=60),
    )
    model = DistributedDataParallel(TwoEncoderModel())
    x_inputs, y_inputs = sample_global_batch()
    results = {}
    for kernel, (case, (x_sizes, y_sizes)) in product(KERNELS, SHARD_SIZES.items()):
        shard = x_inputs.split(x_sizes)[rank], y_inputs.split(y_sizes)[rank]
        global_loss = GlobalMMD(kernel, BANDWIDTH)(*model(*shard))
        results[kernel, case, "global"] = run_backward(model, global_loss)
        per_rank_loss = compute_reference_mmd(*model(*shard), kernel)
        results[kernel, case, "per_rank"] = run_backward(model, per_rank_loss)
    torch.save(results, output_directory / f"rank{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking lets the ranks share this process's imports, which take most of the time.
    torch.multiprocessing.start_processes(
        run_rank, (Path(sys.argv[1]),), nprocs=WORLD_SIZE, start_method="fork"
    )
