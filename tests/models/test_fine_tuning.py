import copy

import pytest
import torch
from torch import nn

from tests.models.transformers_models import save_model
from tests.support import build_smoke_config, build_train_module_and_batch
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import save_weights
from trajdist.config.schema import EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.models.encoders.fine_tuning import (
    find_adapter_parameters,
    select_trainable_parameters,
)
from trajdist.training.initialization import build_initial_model
from trajdist.training.provenance import write_run_provenance
from trajdist.training.setup import open_training_data

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
# From an `embed_dim` of 128, a ViT block has kernels that do not call its layers.
WIDE_VIT = {"snapshot.options": "{embed_dim: 128, depth: 3, num_heads: 2, mlp_ratio: 1}"}
# This model's attention reads `qkv.weight` directly, and its registers are in no layer group.
DINOV3 = WIDE_VIT | {
    "snapshot.backbone": "vit_small_patch16_dinov3_qkvb",
    "snapshot.options.init_values": 1.0,
}


def build_model(cohort, overrides):
    config = build_smoke_config(cohort, overrides=overrides)
    return build_initial_model(config, open_training_data(config))


@pytest.fixture(params=["vit", "timm_dinov3", "transformers"])
def backbone_overrides(request, tmp_path):
    """The settings of a backbone with three blocks."""
    if request.param != "transformers":
        return WIDE_VIT if request.param == "vit" else DINOV3
    save_model(tmp_path, "dinov2")
    return {"snapshot.backbone": f"local-dir:{tmp_path}", "snapshot.options": "{}"}


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_only_the_later_blocks_or_their_adapters_change(cohort, backbone_overrides, lora_rank):
    settings = {"snapshot.frozen_blocks": 2, "snapshot.lora_rank": lora_rank}
    train_module, batch = build_train_module_and_batch(cohort, backbone_overrides | settings)
    network = train_module.objective.model.snapshot.backbone.net
    initial_weights = copy.deepcopy(network.state_dict())
    for _ in range(2):  # `lora_A` has no gradient while `lora_B` is zero
        train_module.step(batch)
    changed_keys = {
        key for key, value in network.state_dict().items() if not value.equal(initial_weights[key])
    }
    last_block_keys = {key for key in initial_weights if ".2." in key}
    if lora_rank:
        assert changed_keys == {key for key in last_block_keys if "lora_" in key} != set()
    else:
        assert {key for key in last_block_keys if key.endswith("weight")} <= changed_keys
        outer_names = {key.split(".")[-2] for key in changed_keys - last_block_keys}
        assert outer_names in ({"norm"}, {"layernorm"})


def test_loading_merges_adapters_as_peft_does(cohort, backbone_overrides):
    settings = {"snapshot.lora_rank": 2, "snapshot.lora_alpha": 6}
    model = build_model(cohort, backbone_overrides | settings)
    adapted = model.snapshot.backbone
    initial_features = adapted(IMAGES)
    for parameter in find_adapter_parameters(adapted):
        nn.init.normal_(parameter, std=0.1)
    merged_model = type(model)(model.spec)
    merged_model.load_state_dict(model.state_dict())
    merged = merged_model.snapshot.backbone
    assert not find_adapter_parameters(merged)
    assert not torch.allclose(adapted(IMAGES), initial_features, atol=1e-3)
    torch.testing.assert_close(merged(IMAGES), adapted(IMAGES), rtol=1e-4, atol=1e-4)
    for name, layer in adapted.named_modules():
        if hasattr(layer, "lora_A"):
            layer.merge()
            torch.testing.assert_close(merged.get_submodule(name).weight, layer.base_layer.weight)


def test_adapters_train_at_the_full_learning_rate(cohort):
    settings = {"snapshot.lora_rank": 2, "snapshot.lora_layers": "qkv"}
    train_module, _ = build_train_module_and_batch(
        cohort, settings | {"train.backbone_lr_scale": 0.1}
    )
    adapters = find_adapter_parameters(train_module.objective.model)
    groups = train_module.strategy.optimizer.param_groups
    assert len(adapters) == 4
    assert {group["peak_lr"] for group in groups if adapters & set(group["params"])} == {1e-3}


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_init_starts_from_the_merged_weights(cohort, tmp_path, lora_rank):
    train_module, _ = build_train_module_and_batch(cohort, {"snapshot.lora_rank": 2})
    source = train_module.objective.model
    for parameter in find_adapter_parameters(source):
        nn.init.normal_(parameter, std=0.1)
    path = tmp_path / "model.safetensors"
    save_weights(path, source.state_dict(), train_module.build_model_info())
    write_run_provenance(RunDirectory(tmp_path), train_module.config, train_module.training_data)
    settings = {"init.snapshot": path, "snapshot.lora_rank": lora_rank, "data.image_size": 32}
    images = IMAGES[:, :, :32, :32]
    actual = build_model(cohort, settings).snapshot.backbone(images)
    torch.testing.assert_close(actual, source.snapshot.backbone(images), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"snapshot.frozen_blocks": 2}, "leaves none of the 2 blocks"),
        ({"temporal.lora_rank": 2}, "test_resnet has none to train"),
        ({"snapshot.lora_rank": 2, "snapshot.lora_layers": "kv"}, "named fc1, fc2, proj, qkv"),
    ],
)
def test_invalid_settings_are_rejected(cohort, overrides, message):
    with pytest.raises(TrajdistError, match=message):
        build_model(cohort, overrides)


def test_adapter_that_is_never_called_is_rejected(cohort, monkeypatch):
    monkeypatch.setattr("trajdist.models.encoders.vit.VitBlock.require_layer_calls", lambda _: None)
    with pytest.raises(TrajdistError, match="does not call its layers named fc1, fc2, proj, qkv"):
        build_model(cohort, WIDE_VIT | {"snapshot.lora_rank": 2})


def test_adapters_of_a_pytorch_transformer_layer_apply_in_evaluation_mode():
    network = nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
    config = EncoderConfig(backbone="mine", lora_rank=2)
    for parameter in select_trainable_parameters(network, config):
        nn.init.normal_(parameter)
    tokens = torch.rand(2, 3, 16)
    expected = network(tokens)
    with torch.no_grad():
        torch.testing.assert_close(network.eval()(tokens), expected, rtol=1e-4, atol=1e-4)


def test_lora_settings_without_a_rank_log_a_warning(capsys):
    select_trainable_parameters(nn.Linear(1, 1), EncoderConfig(backbone="mine", lora_alpha=2))
    assert "lora_rank is 0" in capsys.readouterr().err


def test_missing_peft_names_the_extra(cohort, monkeypatch):
    monkeypatch.setattr("trajdist.models.encoders.fine_tuning.find_spec", lambda _: None)
    with pytest.raises(TrajdistError, match=r"\[lora\] extra"):
        build_model(cohort, {"snapshot.lora_rank": 2})
