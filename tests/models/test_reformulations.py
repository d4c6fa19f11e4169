import pytest
import torch
from timm.models.vision_transformer import Block
from torch import nn
from torch.nn import functional

from trajdist.models.encoders.reformulations import (
    STEM_CONV_ARGUMENTS,
    convolve_channels_last,
    forward_folded_block,
    project_patches,
)


def randomize_parameters(module):
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        nn.init.normal_(parameter, std=0.5)
    return module


def assert_same_function(actual, expected, leaves):
    torch.testing.assert_close(actual, expected)
    cotangent = torch.randn_like(expected)
    actual_gradients = torch.autograd.grad(actual, leaves, cotangent)
    torch.testing.assert_close(actual_gradients, torch.autograd.grad(expected, leaves, cotangent))


@pytest.mark.parametrize("layer_scale", [None, 0.1])
def test_a_folded_block_has_timms_output_and_gradients(layer_scale):
    block = randomize_parameters(Block(16, 2, qkv_bias=True, init_values=layer_scale))
    tokens = torch.randn(3, 5, 16, dtype=torch.float64, requires_grad=True)
    leaves = [tokens, *block.parameters()]
    assert_same_function(forward_folded_block(block, tokens), block(tokens), leaves)


def test_projected_patches_equal_the_convolution():
    layer = randomize_parameters(nn.Conv2d(3, 8, (4, 2), (4, 2)))
    images = torch.randn(2, 3, 13, 8, dtype=torch.float64)
    assert_same_function(project_patches(layer, images), layer(images), list(layer.parameters()))


@pytest.mark.parametrize("size", [(16, 12), (15, 16)])
def test_a_reformulated_stem_equals_the_convolution(size):
    layer = randomize_parameters(nn.Conv2d(3, 8, 7, *STEM_CONV_ARGUMENTS))
    arguments = torch.randn(2, 3, *size, dtype=torch.float64), layer.weight, layer.bias
    actual = convolve_channels_last(*arguments, STEM_CONV_ARGUMENTS)
    assert_same_function(actual, functional.conv2d(*arguments, *STEM_CONV_ARGUMENTS), arguments[1:])
