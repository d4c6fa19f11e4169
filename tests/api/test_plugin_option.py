"""The registration decorators, and `--plugin` on the commands that open a run."""

import shutil
import sys
from unittest.mock import Mock

import pytest

import trajdist
from tests.support import SMOKE_CONFIG_PATH, invoke_cli
from trajdist import registry
from trajdist.objectives.alignment import MMDAlignment

PLUGIN_NAME = "pooled_pixels_plugin"
PLUGIN_SOURCE = """
from torch import nn

import trajdist


@trajdist.register_encoder("pooled_pixels")
def create_encoder(image_size, **options):
    return nn.Sequential(nn.AvgPool2d(image_size // 2), nn.Flatten(), nn.Linear(12, 8))
"""


def unload_plugin():
    sys.modules.pop(PLUGIN_NAME, None)
    registry.ENCODERS._components.pop("pooled_pixels", None)


@pytest.fixture(scope="module")
def plugin_project(cohort, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    (plugin_path := directory / f"{PLUGIN_NAME}.py").write_text(PLUGIN_SOURCE)
    overrides = {"data.path": cohort.location, "out": directory / "run", "plugins": [plugin_path]}
    overrides |= {"snapshot.backbone": "pooled_pixels", "data.image_size": 32, "train.steps": 1}
    trajdist.train(SMOKE_CONFIG_PATH, overrides)
    unload_plugin()
    return directory


@pytest.fixture
def project(plugin_project, manifest, monkeypatch):
    shutil.copy(next(manifest.parent.rglob("*.png")), plugin_project / "image.png")
    monkeypatch.chdir(plugin_project)
    yield
    unload_plugin()


@pytest.mark.parametrize(
    ("kind", "base_class"),
    [
        ("encoder", object),
        ("alignment", MMDAlignment),
        ("task", trajdist.BinaryTask),
        ("objective", trajdist.JointObjective),
        ("callback", trajdist.Callback),
    ],
)
def test_decorator_adds_to_the_registry_of_its_kind(kind, base_class, monkeypatch):
    component_registry = getattr(registry, f"{kind.upper()}S")
    component_registry.list_names()  # the built-in components must outlive the patch
    monkeypatch.setattr(component_registry, "_components", {})

    @getattr(trajdist, f"register_{kind}")("custom")
    class Component(base_class):
        pass

    assert component_registry["custom"] is Component


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", "run"],
        ["predict", "run", "image.png"],
        ["export", "run", "--out", "model.onnx"],
        ["submit", "evaluate", "run", "--dry-run"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_command_imports_a_plugin_only_if_it_is_passed(project, arguments, monkeypatch):
    with pytest.raises(trajdist.TrajdistError, match=f"--plugin {PLUGIN_NAME}"):
        invoke_cli(*arguments)
    assert PLUGIN_NAME not in sys.modules
    if arguments[0] == "export":  # a real export takes many seconds
        monkeypatch.setattr("trajdist.inference.export.export_onnx", Mock())

    output = invoke_cli(*arguments, "--plugin", f"{PLUGIN_NAME}.py", "--plugin", "json")

    assert PLUGIN_NAME in sys.modules
    if arguments[0] == "submit":
        assert f"trajdist evaluate run --plugin {PLUGIN_NAME}.py" in output


@pytest.mark.slow
def test_load_and_submit_take_plugins(project):
    with pytest.raises(trajdist.TrajdistError, match=f"--plugin {PLUGIN_NAME}"):
        trajdist.load("run")
    assert 0 < trajdist.load("run", plugins=PLUGIN_NAME)("image.png") < 1
    unload_plugin()
    submission = trajdist.submit("evaluate", "run", plugins=[PLUGIN_NAME], dry_run=True)
    assert submission.command_lines == [["evaluate", f"--plugin={PLUGIN_NAME}", "--", "run"]]
