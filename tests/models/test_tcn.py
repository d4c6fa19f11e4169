import pytest
import torch
from torch.nn import functional

from trajdist.config.schema import TemporalConfig
from trajdist.models.pooling import compute_received_attention
from trajdist.models.tcn import AttentionTCN, CausalConv, SelfAttention

DIM = 16
LENGTHS = [9, 2, 5, 1]
VISIT_MASK = torch.arange(9) < torch.tensor(LENGTHS)[:, None]
UNUSED_TIMES = torch.zeros(4, 9)


@pytest.fixture
def visits():
    torch.manual_seed(0)
    return torch.randn(4, 9, DIM)


@pytest.fixture
def tcn(visits):
    return AttentionTCN(DIM, TemporalConfig(heads=2))


def test_the_convolutions_are_causal_with_dilations_1_2_4(tcn, visits):
    convolutions = [layer for layer in tcn.modules() if isinstance(layer, CausalConv)]
    for convolution, dilation in zip(convolutions, [1, 1, 2, 2, 4, 4], strict=True):
        jacobian = torch.autograd.functional.jacobian(convolution, visits[:1])
        dependency_mask = (
            jacobian[0, :, :, 0].abs().sum(dim=(1, 3)) > 0
        )  # [output visit, input visit]
        lag = torch.arange(9)[:, None] - torch.arange(9)
        assert torch.equal(
            dependency_mask, torch.isin(lag, torch.tensor([0, dilation, 2 * dilation]))
        )


def test_causal_convolution_matches_conv1d(visits):
    convolution = CausalConv(DIM, kernel_size=3, dilation=2)
    kernel = convolution.linear.weight.view(DIM, 3, DIM).mT
    padded = functional.pad(visits.mT, (4, 0))
    expected = functional.conv1d(padded, kernel, convolution.linear.bias, dilation=2).mT
    torch.testing.assert_close(convolution(visits), expected)


def test_attention_is_unscaled_residual_and_masks_padding(visits):
    layer = SelfAttention(DIM, TemporalConfig(heads=1))
    output, attention = layer(visits, VISIT_MASK, UNUSED_TIMES)
    inputs = visits[2, :5]
    expected = functional.scaled_dot_product_attention(
        layer.queries(inputs), layer.keys(inputs), layer.values(inputs), scale=1
    )
    torch.testing.assert_close(output[2, :5], inputs + expected)
    torch.testing.assert_close((attention * VISIT_MASK[:, None]).sum(dim=-1), torch.ones(4, 9))


def test_an_embedding_is_independent_of_the_rest_of_its_batch(tcn, visits):
    batch_features, weights = tcn(visits, VISIT_MASK, UNUSED_TIMES)
    for row, length in enumerate(LENGTHS):
        single_features, single_weights = tcn(
            visits[row, None, :length], VISIT_MASK[row, None, :length], UNUSED_TIMES
        )
        torch.testing.assert_close(batch_features[row], single_features[0])
        torch.testing.assert_close(weights[row], functional.pad(single_weights[0], (0, 9 - length)))


def test_pooling_weights_are_not_constant(tcn, visits):
    _, weights = tcn(visits, VISIT_MASK, UNUSED_TIMES)
    torch.testing.assert_close(weights.sum(dim=1), torch.ones(4))
    assert weights[0].max() > 1.2 * weights[0].min()


def test_received_attention_excludes_padded_queries():
    attention = torch.tensor([[[0.9, 0.1, 0], [0.7, 0.3, 0], [0, 1, 0]]])
    received = compute_received_attention(
        attention, torch.tensor([[True, True, False]]), is_causal=False
    )
    torch.testing.assert_close(received[0], torch.tensor([1.6, 0.4, 0]))
