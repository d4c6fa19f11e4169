"""Registering components, importing plugins, and the errors for a plugin's encoder."""

import sys
from types import SimpleNamespace
from uuid import uuid4

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import trajdist
from tests.support import build_smoke_config
from trajdist.artifacts.weights import check_plugins_imported
from trajdist.cluster.submit import prepare_training_job
from trajdist.config.schema import EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.models.base import Model
from trajdist.models.encoders.backbone import Backbone
from trajdist.models.spec import PluginComponent
from trajdist.registry import ALIGNMENTS, ENCODERS, Registry, import_plugins
from trajdist.training.initialization import build_initial_model
from trajdist.training.setup import find_unlisted_plugins, open_training_data


@pytest.fixture
def plugin_name(tmp_path, monkeypatch):
    """A module name that has not been imported, with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)
    name = f"plugin_{uuid4().hex}"
    yield name
    sys.modules.pop(name, None)


@pytest.fixture
def build_backbone(monkeypatch):
    """A function that registers an encoder factory for this test, and builds its `Backbone`."""
    ENCODERS.list_names()

    def register_and_build(factory, name="custom_encoder", **settings):
        monkeypatch.setitem(ENCODERS._components, name, factory)
        return Backbone(EncoderConfig(backbone=name, **settings), 16, download_weights=True)

    return register_and_build


def build_normalized_encoder(**norm_options):
    return nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.BatchNorm2d(8, **norm_options), nn.Flatten())


def test_module_can_replace_its_own_component_but_not_a_builtin():
    registry = Registry("example", "trajdist.errors")
    registry.register("name")(lambda: "first")
    registry.register("name")(lambda: "second")
    assert registry["name"]() == "second"
    assert registry.get_plugin_name("name") == __name__
    with pytest.raises(TrajdistError, match="cannot register the alignment 'linear'"):
        ALIGNMENTS.register("linear")(lambda: None)
    assert ALIGNMENTS.get_plugin_name("linear") is None


def test_decorator_without_a_name_is_an_error():
    with pytest.raises(TrajdistError, match=r'@register_encoder\("name"\)'):
        ENCODERS.register(nn.Identity)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"align.method": "lnear"}, "alignment 'lnear' is not registered. Did you mean 'linear'"),
        ({"objective": "jiont"}, "objective 'jiont' is not registered. Did you mean 'joint'"),
        ({"callbacks": "[absent]"}, "callback 'absent' is not registered"),
        ({"task": "regression"}, "reads regression labels, but the cohort has binary labels"),
    ],
)
def test_invalid_component_is_rejected_at_startup(cohort, overrides, message):
    config = build_smoke_config(cohort, overrides=overrides)
    with pytest.raises(TrajdistError, match=message):
        build_initial_model(config, open_training_data(config))


def test_plugin_is_imported_once_whether_by_name_or_by_file(plugin_name, tmp_path, capsys):
    (tmp_path / f"{plugin_name}.py").write_text("print('imported')")
    search_path = list(sys.path)
    import_plugins([plugin_name, f"{plugin_name}.py", str(tmp_path / f"{plugin_name}.py")])
    assert capsys.readouterr().out == "imported\n"
    assert sys.path == search_path


def test_missing_plugin_is_distinguished_from_its_missing_dependency(plugin_name, tmp_path):
    with pytest.raises(TrajdistError, match="is neither installed nor in"):
        import_plugins([plugin_name])
    with pytest.raises(TrajdistError, match="does not exist"):
        import_plugins([f"{plugin_name}.py"])
    (tmp_path / f"{plugin_name}.py").write_text("import absent_dependency")
    for plugin in (plugin_name, f"{plugin_name}.py"):
        with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
            import_plugins([plugin])


def test_plugin_file_cannot_replace_another_module(tmp_path):
    (tmp_path / "json.py").write_text("")
    with pytest.raises(TrajdistError, match="another module is named 'json'"):
        import_plugins([str(tmp_path / "json.py")])


def test_plugin_encoder_gets_unnormalized_contiguous_rgb_images(build_backbone):
    class FlatteningEncoder(nn.Module):
        def forward(self, images):
            return images.view(len(images), -1)

    backbone = build_backbone(lambda image_size: FlatteningEncoder())
    images = torch.rand(2, 1, 16, 16)
    assert backbone.width == 3 * 16 * 16
    assert torch.equal(backbone(images), images.repeat(1, 3, 1, 1).flatten(1))
    assert backbone(images[:0]).shape == (0, backbone.width)


@pytest.mark.parametrize(
    ("factory", "settings", "message"),
    [
        (lambda image_size: nn.Identity(), {}, r"shape \[n, width\], but returned \[1, 3, 16"),
        (lambda image_size: nn.Identity, {}, "must return an nn.Module, but returned type"),
        (lambda image_size: nn.Flatten(), {"options": {"depth": 2}}, "cannot take the options"),
        (lambda image_size: nn.Flatten(), {"name": "resnet18"}, "is also a timm model"),
        (lambda image_size: nn.BatchNorm1d(3), {}, "BatchNorm1d"),
        (lambda image_size: build_normalized_encoder(), {}, "has untrained BatchNorm layers"),
        (
            lambda image_size: build_normalized_encoder(track_running_stats=False),
            {},
            "track_running_stats=False",
        ),
    ],
)
def test_invalid_plugin_encoder_is_rejected(build_backbone, factory, settings, message):
    with pytest.raises(TrajdistError, match=message):
        build_backbone(factory, **settings)


@pytest.mark.parametrize("batch_norm", ["frozen", "group"])
def test_batch_norm_without_affine_parameters_is_made_batch_independent(build_backbone, batch_norm):
    backbone = build_backbone(
        lambda image_size: build_normalized_encoder(affine=False), batch_norm=batch_norm
    )
    images = torch.rand(3, 3, 16, 16)
    torch.testing.assert_close(backbone(images)[:1], backbone(images[:1]))


def test_only_parameters_without_a_gradient_are_frozen(build_backbone, capsys):
    class CheckpointedEncoder(nn.Module):
        def __init__(self, image_size):
            super().__init__()
            self.stem, self.block, self.unused = nn.Conv2d(3, 4, 16), nn.Linear(4, 4), nn.PReLU()

        def forward(self, images):
            return checkpoint(self.block, self.stem(images).flatten(1), use_reentrant=True)

    model = Model(SimpleNamespace(image_size=16))
    model.backbone = build_backbone(CheckpointedEncoder)
    model.freeze_unused_parameters()
    parameters = dict(model.backbone.net.named_parameters())
    assert list(parameters) == ["stem.weight", "stem.bias", "block.weight", "block.bias"]
    assert all(parameter.grad is None for parameter in parameters.values())
    assert "parameters unused.weight get no gradient" in capsys.readouterr().err


def test_class_that_does_not_implement_its_base_class_is_rejected():
    with pytest.raises(TrajdistError, match=r"must be a subclass of trajdist\.Task"):
        trajdist.register_task("invalid")(object)
    with pytest.raises(TrajdistError, match="must implement compute_local_sums, compute_loss"):
        trajdist.register_alignment("invalid")(type("Incomplete", (trajdist.Alignment,), {}))


def test_component_that_a_job_would_lack_is_rejected(cohort, plugin_name, tmp_path, monkeypatch):
    monkeypatch.setattr(ALIGNMENTS, "_components", {name: ALIGNMENTS[name] for name in ["linear"]})
    (tmp_path / f"{plugin_name}.py").write_text(f"import {plugin_name}_inner")
    (tmp_path / f"{plugin_name}_inner.py").write_text(
        "from trajdist.objectives.alignment import ALIGNMENTS, MMDAlignment\n"
        "@ALIGNMENTS.register('inner')\n"
        "class InnerAlignment(MMDAlignment): pass"
    )
    overrides = {"align.method": "inner", "plugins": f"[{plugin_name}]"}
    config = build_smoke_config(cohort, tmp_path / "run", overrides)
    import_plugins(config.plugins)
    assert find_unlisted_plugins(config) == []
    with pytest.raises(TrajdistError, match=f"lack the components that {plugin_name}_inner"):
        prepare_training_job(config.model_copy(update={"plugins": []}), tmp_path, dry_run=True)


def test_error_for_a_component_from_a_script_does_not_suggest_importing_main(tmp_path):
    component = PluginComponent(name="absent", plugin="__main__")
    spec = SimpleNamespace(plugin_components={"task": component})
    with pytest.raises(TrajdistError, match="the training script or notebook registered itself"):
        check_plugins_imported(tmp_path, spec)
