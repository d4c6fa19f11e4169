import copy

import pytest
import timm
import torch

from trajdist.config.schema import EncoderConfig
from trajdist.models.encoders import cpu_kernels
from trajdist.models.encoders.backbone import Backbone
from trajdist.models.encoders.policy import ExecutionPolicy
from trajdist.models.encoders.vit import ClassTokenBlock, VitBlock, replace_vit_layers


def build_modified_and_original_vit(**options):
    torch.manual_seed(0)
    size_options = {"img_size": 64, "depth": 3, "num_classes": 0}
    original = timm.create_model("vit_tiny_patch16_224", **size_options | options)
    # At initialization, attention is almost uniform and biases are zero, which would hide errors.
    for parameter in original.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    modified = copy.deepcopy(original)
    replace_vit_layers(modified, ExecutionPolicy(), keep_all_tokens=False)
    return modified, original


def compute_output_and_gradients(model, use_bf16):
    """Use 100 images, which give enough tokens to expose a sum that accumulates in bf16."""
    torch.manual_seed(1)
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
        output = model(torch.randn(100, 3, 64, 64))
    (output * torch.randn(output.shape[1:])).sum().backward()
    # The softmax cancels a bias on the keys, so its gradient has no relative error to measure.
    gradients = [
        parameter.grad
        for name, parameter in model.named_parameters()
        if not name.endswith("k_norm.bias")
    ]
    return [output.detach(), *gradients]


def compute_relative_errors(actual_tensors, expected_tensors):
    pairs = zip(actual_tensors, expected_tensors, strict=True)
    return torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs])


@pytest.mark.parametrize(
    "options", [{}, {"global_pool": "avg", "init_values": 0.5, "drop_path_rate": 0.3}]
)
@pytest.mark.slow
def test_cpu_kernels_match_timm_in_fp32_and_have_a_similar_bf16_error(options):
    modified, original = build_modified_and_original_vit(**options)
    assert [block.supports_cpu_kernels for block in modified.blocks] == [True, True, not options]
    assert type(modified.blocks[0]) is VitBlock
    assert type(modified.blocks[-1]) is (VitBlock if options else ClassTokenBlock)
    expected = compute_output_and_gradients(original, use_bf16=False)

    def measure_errors(model, use_bf16):
        return compute_relative_errors(compute_output_and_gradients(model, use_bf16), expected)

    assert measure_errors(modified, use_bf16=False).max() < 2e-5
    timm_errors = measure_errors(original, use_bf16=True)
    assert (measure_errors(modified, use_bf16=True) <= 1.5 * timm_errors).all()


def test_a_common_key_offset_does_not_reduce_bf16_precision():
    torch.manual_seed(0)
    qkv = (torch.randn(4, 50, 3, 128) + torch.tensor([[0], [16], [0]])).flatten(2).bfloat16()
    actual = cpu_kernels._compute_attention(2, qkv)
    expected = cpu_kernels._compute_attention(2, qkv.float())
    assert compute_relative_errors([actual], [expected]) < 0.006  # measured: 0.0036


@pytest.mark.parametrize(
    "option",
    [
        {"qk_norm": True},
        {"qkv_bias": False},
        {"scale_attn_norm": True},
        {"scale_mlp_norm": True},
        {"proj_drop_rate": 0.1},
        {"attn_drop_rate": 0.1},
        {"norm_layer": "rmsnorm"},
        {"act_layer": "prelu"},
    ],
)
def test_blocks_with_other_layers_do_not_use_cpu_kernels(option):
    modified, _ = build_modified_and_original_vit(**option)
    assert not any(block.supports_cpu_kernels for block in modified.blocks)


def test_layer_norm_gradients_are_accurate_under_bf16():
    torch.manual_seed(0)
    options = {"embed_dim": 48, "depth": 2, "qk_norm": True}
    backbone = Backbone(EncoderConfig(backbone="vit_tiny_patch16_224", options=options), 64, False)
    actual = compute_output_and_gradients(backbone, use_bf16=True)
    expected = compute_output_and_gradients(backbone, use_bf16=False)
    assert compute_relative_errors(actual, expected).max() < 0.02  # measured: 0.010


def measure_saved_bytes(block, image_count):
    saved_tensors = []
    with (
        torch.autocast("cpu", torch.bfloat16),
        torch.autograd.graph.saved_tensors_hooks(saved_tensors.append, torch.as_tensor),
    ):
        block(torch.randn(image_count, 17, 192, requires_grad=True))
    sizes = {tensor.data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved_tensors}
    return sum(sizes.values())


def test_cpu_kernels_halve_the_activation_memory():
    # The difference between two batch sizes excludes the saved weights.
    kernel_bytes, timm_bytes = (
        measure_saved_bytes(model.blocks[0], 4) - measure_saved_bytes(model.blocks[0], 2)
        for model in build_modified_and_original_vit()
    )
    assert kernel_bytes < 0.55 * timm_bytes
