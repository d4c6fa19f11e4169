import copy

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from trajdist.config.schema import EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.models.encoders.backbone import Backbone
from trajdist.models.encoders.norms import ConvWithFrozenNorm, freeze_batch_norm
from trajdist.models.encoders.policy import ExecutionPolicy
from trajdist.models.encoders.vit import ClassTokenBlock, VitBlock, replace_vit_layers
from trajdist.registry import ENCODERS


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.rand(3, 3, 64, 64)


def randomize_batch_norms(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.2, 0.8)
    return model.eval()


def assert_same_function(modified, original, images):
    """Compare outputs and gradients in float64, where the tolerances can be tight."""
    outputs = [model.double()(images.double()) for model in (modified, original)]
    torch.testing.assert_close(*outputs, rtol=1e-5, atol=1e-6)
    for output in outputs:
        output[:, ::2].square().mean().backward()
    expected = dict(original.named_parameters())
    for name, parameter in modified.named_parameters():
        torch.testing.assert_close(parameter.grad, expected[name].grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["resnet18", "test_resnet", "test_efficientnet"])
def test_frozen_batch_norm_in_training_matches_evaluation_mode(images, name):
    original = randomize_batch_norms(timm.create_model(name, num_classes=0))
    frozen = copy.deepcopy(original)
    freeze_batch_norm(frozen)
    has_folded_norm = any(isinstance(layer, ConvWithFrozenNorm) for layer in frozen.modules())
    assert has_folded_norm == ("resnet" in name)
    assert_same_function(frozen.train(), original, images)


@pytest.mark.parametrize("options", [{}, {"init_values": 0.5, "qk_norm": True, "reg_tokens": 2}])
def test_class_token_block_matches_timm(images, options):
    original = timm.create_model(
        "vit_tiny_patch16_224", num_classes=0, img_size=64, depth=2, **options
    )
    modified = copy.deepcopy(original)
    replace_vit_layers(modified, ExecutionPolicy(uses_cpu_kernels=False), keep_all_tokens=False)
    assert isinstance(modified.blocks[-1], ClassTokenBlock)
    assert modified.state_dict().keys() == original.state_dict().keys()
    assert_same_function(modified, original, images)


def test_vit_subclass_gets_compilable_blocks_that_keep_all_tokens(images):
    original = timm.create_model(
        "deit_tiny_distilled_patch16_224", num_classes=0, img_size=64, depth=2
    )
    modified = copy.deepcopy(original)
    replace_vit_layers(modified, ExecutionPolicy(), keep_all_tokens=False)
    assert [type(block) for block in modified.blocks] == [VitBlock, VitBlock]
    assert_same_function(modified, original, images)


@pytest.mark.parametrize("batch_norm", ["frozen", "group"])
@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_no_layer_uses_batch_statistics(images, name, batch_norm):
    config = EncoderConfig(backbone=name, batch_norm=batch_norm)
    backbone = Backbone(config, 64, download_weights=False).train()
    batch_features = backbone(images)
    assert batch_features.shape == (3, backbone.width)
    torch.testing.assert_close(batch_features[:1], backbone(images[:1]), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [1, 1, 2, 1]}),
        ("legacy_seresnet18", {}),
    ],
)
def test_timm_default_dropout_is_disabled(images, name, options):
    config = EncoderConfig(backbone=name, options=options)
    backbone = Backbone(config, 64, download_weights=False).train()
    repeated_images = images.repeat(8, 1, 1, 1)
    assert torch.equal(backbone(repeated_images), backbone(repeated_images))


def test_empty_batch_gives_every_parameter_a_zero_gradient(images):
    config = EncoderConfig(backbone="test_resnet", pretrained=False)
    backbone = Backbone(config, 64, download_weights=False)
    backbone(images[:0]).sum().backward()
    assert all(parameter.grad.eq(0).all() for parameter in backbone.parameters())


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_pretrained_weights_and_normalization_match_timm(images, tmp_path, name, channels):
    size_options = {"img_size": 64} if name == "test_vit" else {}
    original = randomize_batch_norms(timm.create_model(name, num_classes=0, **size_options))
    save_file(original.state_dict(), tmp_path / "weights.safetensors")
    options = {"pretrained_cfg_overlay": {"file": str(tmp_path / "weights.safetensors")}}
    backbone = Backbone(EncoderConfig(backbone=name, options=options), 64, download_weights=True)
    mean, std = (
        torch.tensor(original.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
    )
    images = images[:, :channels]
    torch.testing.assert_close(
        backbone(images), original((images - mean) / std), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "resnet_18"}, "nearest is 'resnet18'"),
        ({"backbone": "resnet18.no_such_tag"}, "no_such_tag"),
        ({"backbone": "resnet18", "options": {"dept": 2}}, "dept"),
        ({"backbone": "resnet18", "options": {"in_chans": 1}}, "cannot take 3 channels"),
        ({"backbone": "levit_128s"}, "batch statistics"),
    ],
)
def test_invalid_encoder_config_raises_a_specific_error(settings, message):
    with pytest.raises(TrajdistError, match=message):
        Backbone(EncoderConfig(**settings), 224, download_weights=False)


def test_value_error_of_a_plugin_encoder_propagates(monkeypatch):
    class FaultyEncoder(nn.Module):
        def forward(self, images):
            raise ValueError("a bug in the plugin")

    monkeypatch.setattr(ENCODERS, "_components", dict(ENCODERS._components))
    ENCODERS.register("faulty")(lambda image_size: FaultyEncoder())
    with pytest.raises(ValueError, match="a bug in the plugin"):
        Backbone(EncoderConfig(backbone="faulty"), 32, download_weights=False)
