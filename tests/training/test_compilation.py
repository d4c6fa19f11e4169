from copy import deepcopy
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.support import build_train_module_and_batch
from trajdist.config.schema import EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.models.encoders.backbone import Backbone, find_backbones
from trajdist.training.compilation import compile_backbones
from trajdist.training.execution import is_graph_capturable
from trajdist.training.flops import measure_image_flops
from trajdist.training.host_sync import HostSyncDetector


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda images: images * 2 + images[torch.arange(2)], True),
        (lambda images: images * images.max().item(), False),
        (lambda images: images + images[images > 0].sum(), False),
        (lambda images: images * torch.tensor([2.0]), False),
        (lambda images: images.index_put((images > 0,), images.max()), False),
        (lambda images: (images.to("meta"), images)[1], False),
    ],
)
def test_a_backbone_that_synchronizes_with_the_host_is_not_capturable(operation, expected):
    backbone = Backbone(
        EncoderConfig(backbone="resnet10t", pretrained=False), 32, download_weights=False
    )
    backbone.net.register_forward_pre_hook(lambda _, inputs: operation(*inputs))
    assert is_graph_capturable(backbone, 32) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vit_small_patch16_224", "resnet18"])
def test_the_default_backbones_are_capturable(name):
    backbone = Backbone(EncoderConfig(backbone=name, pretrained=False), 32, download_weights=False)
    assert is_graph_capturable(backbone.cuda(), 32)


@pytest.mark.parametrize("settings", [{}, {"align.method": "paired"}, {"objective": "pretraining"}])
def test_a_step_reads_nothing_back_from_the_device(edge_case_cohort, settings):
    train_module, batch = build_train_module_and_batch(
        edge_case_cohort, settings | {"train.micro_batch": 8}
    )
    with HostSyncDetector(train_module.device) as detector:
        terms = train_module.step(batch)
        assert detector.device_to_host_operations == []
        terms["loss"].item()
    assert len(detector.device_to_host_operations) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("drop_path", "graph_count"), [(0, 3), (0.2, 4)])
def test_one_compilation_serves_all_blocks_and_batch_sizes_with_equal_losses(
    cohort, monkeypatch, drop_path, graph_count
):
    """The `aot_eager` backend traces as usual, but skips Inductor's slow code generation."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compile_with_counter = partial(torch.compile, backend=counter, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, options: compile_with_counter(function))
    settings = {"train.optimizer": "sgd", "train.batch_size": 8, "snapshot.drop_path": drop_path}
    settings["snapshot.options"] = "{embed_dim: 128, depth: 6, num_heads: 2}"
    eager, compiled = (
        build_train_module_and_batch(cohort, settings | {"train.compile": should_compile})[0]
        for should_compile in (False, True)
    )
    frame_counts, batch_sizes = [], set()
    for batch in eager.load_training_batches(range(10)):
        losses = [train_module.step(batch)["loss"] for train_module in (eager, compiled)]
        torch.testing.assert_close(*losses)
        frame_counts.append(counter.frame_count)
        batch_sizes.add(len(batch.images))
    # One graph each: the ViT's inner blocks (or their attention and MLP), its last, and the ResNet.
    assert frame_counts[0] == graph_count
    assert frame_counts[-1] == frame_counts[1] < len(batch_sizes)


@pytest.mark.parametrize(
    ("other_frozen_module", "recompute_count"), [("", 1), (", temporal.backbone", 0)]
)
def test_frozen_encoders_skip_recomputation(edge_case_cohort, other_frozen_module, recompute_count):
    settings = {"train.freeze": f"[snapshot.backbone{other_frozen_module}]", "train.micro_batch": 4}
    (train_module, batch), calls = build_train_module_and_batch(edge_case_cohort, settings), []
    train_module.strategy.wrapped_module.register_forward_hook(lambda *_: calls.append(1))
    train_module.step(batch)
    assert (
        len(calls) == batch.micro_batch_count + recompute_count * (batch.micro_batch_count - 1) > 1
    )


@pytest.mark.slow
def test_a_compiler_failure_falls_back_to_eager_unless_compilation_is_required(
    edge_case_cohort, capsys
):
    torch._dynamo.reset()
    (eager, batch), (train_module, _) = (
        build_train_module_and_batch(edge_case_cohort, {"train.compile": "null"}) for _ in range(2)
    )
    with patch("torch._inductor.compile_fx.compile_fx", side_effect=OSError("no gcc")):
        assert not compile_backbones(train_module.objective, 2, train_module.device)
        torch.testing.assert_close(train_module.step(batch)["loss"], eager.step(batch)["loss"])
        assert "no gcc" in capsys.readouterr().err
        with pytest.raises(TrajdistError, match=r"(?s)train\.compile is true.*no gcc"):
            build_train_module_and_batch(edge_case_cohort, {"train.compile": True})
    assert not torch._dynamo.config.suppress_errors


@pytest.mark.slow
def test_image_flops_match_the_published_counts(edge_case_cohort):
    settings = {"snapshot.options": "{}", "data.image_size": 224, "train.batch_size": 1}
    settings |= {"temporal.backbone": "resnet18", "train.freeze": "[temporal.backbone]"}
    train_module, _ = build_train_module_and_batch(edge_case_cohort, settings)
    for backbone in find_backbones(train_module.objective.model):
        backbone.policy.uses_cpu_kernels = False
    with sdpa_kernel(SDPBackend.MATH):  # PyTorch counts nothing for a CPU's fused attention
        flops = measure_image_flops(train_module.objective, train_module.device)
    # timm lists 1.26 and 1.82 GMACs. The ViT's last block computes only its keys and values.
    assert flops.snapshot == pytest.approx(3 * 2 * 1.17e9, rel=0.02)
    assert flops.trajectory == pytest.approx(2 * 1.82e9, rel=0.02)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temporal.backbone": "shared"},
        {"objective": "trajectory"},
        {"snapshot.frozen_blocks": 1},
        {"snapshot.lora_rank": 2},
    ],
    ids=str,
)
def test_step_flops_equal_those_of_a_forward_and_a_backward_pass(edge_case_cohort, settings):
    train_module, batch = build_train_module_and_batch(edge_case_cohort, settings)
    objective = train_module.objective
    (micro_batch,) = batch.split_micro_batches()
    assert micro_batch.trajectory_image_count > 0
    with sdpa_kernel(SDPBackend.MATH):
        flops = measure_image_flops(objective, train_module.device)
        with FlopCounterMode(display=False) as counter:
            sum(features.sum() for features in objective.forward_encoders(micro_batch)).backward()
    assert flops.compute_total_flops(batch.global_image_counts) == counter.get_total_flops()


@pytest.mark.parametrize("mode", ["grouped", "compiled"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("test_resnet", {}), ("vit_tiny_patch16_224", {"embed_dim": 48, "depth": 2, "num_heads": 2})],
)
def test_a_deep_copy_of_a_backbone_uses_its_own_weights(name, options, mode):
    config = EncoderConfig(backbone=name, pretrained=False, options=options)
    original, reference = (Backbone(config, 32, download_weights=False) for _ in range(2))
    images, compiled_functions = torch.rand(3, 3, 32, 32), []
    if mode == "grouped":
        original.policy.group_size = 2
    else:
        original.policy.compiler = lambda function: compiled_functions.append(function) or function
    original_features = original(images)

    backbone_copy = deepcopy(original)
    backbone_copy.load_state_dict(reference.state_dict())
    compiled_functions.clear()
    copy_features = backbone_copy(images)
    copy_features.square().sum().backward()

    assert bool(compiled_functions) == (mode == "compiled")
    assert not torch.allclose(copy_features, original_features, atol=1e-3)
    torch.testing.assert_close(copy_features, reference(images), atol=1e-4, rtol=1e-4)
    assert all(parameter.grad is None for parameter in original.parameters())
    assert torch.equal(original(images), original_features)
