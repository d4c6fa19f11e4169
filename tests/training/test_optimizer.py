import pytest
import timm
import torch

from tests.support import (
    build_smoke_config,
    copy_as_interrupted_run,
    flatten_weights,
    train_in_process,
)
from trajdist.artifacts.weights import read_weights
from trajdist.models.branches import JointModel
from trajdist.training.model_spec import build_model_spec
from trajdist.training.optimizer import build_optimizer, compute_lr_factor, set_lr
from trajdist.training.setup import resolve_training_data


def test_the_schedule_is_linear_warmup_then_cosine_decay():
    factors = [
        compute_lr_factor(step, total_steps=109, warmup_fraction=0.09) for step in range(1, 110)
    ]
    assert factors[:10] == pytest.approx([tenth / 10 for tenth in range(1, 11)])
    assert factors[9:] == sorted(factors[9:], reverse=True)
    assert factors[34] == pytest.approx(0.5 + 0.5**1.5)
    assert 0 < factors[-1] < 1e-3


def test_backbones_have_a_scaled_lr_and_only_matrices_have_weight_decay(cohort):
    config = build_smoke_config(cohort, overrides={"train.lr": 1, "train.backbone_lr_scale": 0.1})
    model = JointModel(build_model_spec(config, resolve_training_data(config, [cohort])))
    optimizer = build_optimizer(model, config.train)
    set_lr(optimizer, 0.5)
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    expected = {
        "snapshot.backbone.net.blocks.0.mlp.fc1.weight": (0.05, 0.05),
        "snapshot.backbone.net.pos_embed": (0.05, 0),
        "temporal.backbone.net.bn1.weight": (0.05, 0),
        "temporal.tcn.levels.0.first.linear.weight": (0.5, 0.05),
        "snapshot.head.linear.bias": (0.5, 0),
    }
    for name, (lr, decay) in expected.items():
        group = groups[id(model.get_parameter(name))]
        assert (group["lr"], group["weight_decay"], group["fused"]) == (lr, decay, True)


def test_no_weight_decay_of_a_backbone_is_respected(cohort):
    settings = {"snapshot.backbone": "swin_tiny_patch4_window7_224"}
    settings["snapshot.options"] = "{embed_dim: 8, depths: [1, 1], num_heads: [2, 2]}"
    config = build_smoke_config(cohort, overrides=settings)
    model = JointModel(build_model_spec(config, resolve_training_data(config, [cohort])))
    groups = build_optimizer(model, config.train).param_groups
    decays = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    attention = model.snapshot.backbone.net.layers[0].blocks[0].attn
    assert decays[attention.relative_position_bias_table] == 0
    assert decays[attention.qkv.weight] == 0.05


@pytest.mark.parametrize("is_padded", [False, True])
def test_an_unused_parameter_is_saved_unchanged_and_resumes(
    cohort, tmp_path, monkeypatch, is_padded
):
    def create_with_unused_parameter(*arguments, create=timm.create_model, **options):
        net = create(*arguments, **options)
        net.unused = torch.nn.Parameter(torch.ones(2, 2))
        return net

    monkeypatch.setattr(timm, "create_model", create_with_unused_parameter)
    settings = {"train.steps": 2, "checkpoint.every": 1, "train.pad_batches": is_padded}
    uninterrupted_run = train_in_process(build_smoke_config(cohort, tmp_path / "whole", settings))
    resumed_run = train_in_process(
        build_smoke_config(
            cohort, copy_as_interrupted_run(uninterrupted_run, tmp_path / "resumed"), settings
        )
    )
    assert torch.equal(flatten_weights(resumed_run), flatten_weights(uninterrupted_run))
    assert (
        read_weights(uninterrupted_run / "model.safetensors")["snapshot.backbone.net.unused"]
        .eq(1)
        .all()
    )
