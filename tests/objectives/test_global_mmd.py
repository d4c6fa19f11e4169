"""GlobalMMD against the kernel form of the MMD, in one process and under DDP."""

import sys

import pytest
import torch

from tests.objectives import global_mmd_ranks
from tests.objectives.global_mmd_ranks import (
    BANDWIDTH,
    KERNELS,
    SHARD_SIZES,
    WORLD_SIZE,
    TwoEncoderModel,
    compute_reference_mmd,
    run_backward,
    sample_global_batch,
)
from tests.support import REPOSITORY_ROOT, run_forked_process
from trajdist.errors import TrajdistError
from trajdist.objectives.global_mmd import GlobalMMD, _get_fourier_directions


@pytest.fixture
def embeddings():
    generator = torch.Generator().manual_seed(0)
    x = 0.3 * torch.randn(9, 6, generator=generator)
    y = 0.3 * torch.randn(5, 6, generator=generator) + 0.4
    return x.requires_grad_(), y.requires_grad_()


def assert_same_value_and_gradient(actual, expected, inputs):
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=1e-7)
    gradients = [torch.autograd.grad(loss, inputs) for loss in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("kernel", KERNELS)
def test_value_and_gradient_match_the_kernel_form(embeddings, kernel):
    actual = GlobalMMD(kernel, BANDWIDTH)(*embeddings)
    assert_same_value_and_gradient(actual, compute_reference_mmd(*embeddings, kernel), embeddings)


@pytest.mark.parametrize("bandwidth", [0.5, 1, 2])
def test_fourier_features_approximate_the_gaussian_kernel(embeddings, bandwidth):
    x, y = embeddings
    rows = torch.cat([x, y])
    gram_matrix = (-torch.cdist(rows, rows).square() / (2 * bandwidth**2)).exp()
    signed_weights = torch.tensor([1 / len(x)] * len(x) + [-1 / len(y)] * len(y))
    expected = signed_weights @ gram_matrix @ signed_weights
    actual = GlobalMMD("gaussian", bandwidth)(x, y)
    assert actual.item() == pytest.approx(expected.item(), rel=0.03)


@pytest.mark.parametrize("kernel", KERNELS)
def test_masked_rows_are_ignored_even_if_they_are_nan(embeddings, kernel):
    x, y = embeddings
    x_mask = torch.arange(len(x)) % 3 > 0
    y_mask = torch.arange(len(y)) < 3
    padded_x = x + torch.where(x_mask, 0, torch.nan)[:, None]
    actual = GlobalMMD(kernel, BANDWIDTH)(padded_x, y, x_mask, y_mask)
    expected = compute_reference_mmd(x[x_mask], y[y_mask], kernel)
    assert_same_value_and_gradient(actual, expected, embeddings)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("x_count", "y_count"), [(0, 5), (9, 0), (0, 0)])
def test_an_empty_set_gives_a_zero_loss_and_gradient(embeddings, kernel, x_count, y_count):
    x, y = embeddings
    loss = GlobalMMD(kernel)(x[:x_count], y[:y_count])
    assert loss == 0
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, embeddings))


@pytest.mark.parametrize("kernel", KERNELS)
def test_autocast_does_not_reduce_the_precision(embeddings, kernel):
    x, y = (tensor.bfloat16() for tensor in embeddings)
    with torch.autocast("cpu", torch.bfloat16):
        actual = GlobalMMD(kernel, BANDWIDTH)(x, y)
    expected = GlobalMMD(kernel, BANDWIDTH)(x.float(), y.float())
    assert_same_value_and_gradient(actual, expected, (x, y))


def test_a_first_call_in_inference_mode_does_not_prevent_training(embeddings):
    _get_fourier_directions.cache_clear()
    mmd = GlobalMMD("gaussian", BANDWIDTH)
    with torch.inference_mode():
        mmd(*embeddings)
    expected = compute_reference_mmd(*embeddings, "gaussian")
    assert_same_value_and_gradient(mmd(*embeddings), expected, embeddings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "rbf"}, "kernel must be .* 'rbf'"),
        ({"bandwidth": 0}, "bandwidth must be positive"),
        ({"bandwidth": float("nan")}, "bandwidth must be positive"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(TrajdistError, match=message):
        GlobalMMD(**options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": torch.zeros(0)}, r"\[0\] and \[2, 4\]"),
        ({"y": torch.zeros(2, 1)}, r"\[3, 4\] and \[2, 1\]"),
        ({"x_mask": torch.ones(3)}, "x_mask must be a bool tensor"),
        ({"y_mask": torch.ones(1, dtype=torch.bool)}, r"y_mask .* shape \[2\]"),
    ],
)
def test_invalid_tensors_are_rejected(arguments, message):
    with pytest.raises(TrajdistError, match=message):
        GlobalMMD()(**{"x": torch.zeros(3, 4), "y": torch.zeros(2, 4)} | arguments)


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("global_mmd")
    command = [sys.executable, "-m", global_mmd_ranks.__name__, output_directory]
    run_forked_process(*command, cwd=REPOSITORY_ROOT)
    return [torch.load(output_directory / f"rank{rank}.pt") for rank in range(WORLD_SIZE)]


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("case", SHARD_SIZES)
def test_two_ranks_match_one_process_and_per_rank_means_do_not(rank_results, kernel, case):
    model = TwoEncoderModel()
    reference_loss = compute_reference_mmd(*model(*sample_global_batch()), kernel)
    expected_loss, expected_gradient = run_backward(model, reference_loss)

    def compute_relative_error(gradient):
        return (gradient - expected_gradient).norm() / expected_gradient.norm()

    first_rank, second_rank = (results[kernel, case, "global"] for results in rank_results)
    torch.testing.assert_close(first_rank, second_rank, rtol=0, atol=0)
    loss, gradient = first_rank
    _, control_gradient = rank_results[0][kernel, case, "per_rank"]
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-6)
    assert compute_relative_error(gradient) < 2e-6
    assert compute_relative_error(control_gradient) > 0.05
