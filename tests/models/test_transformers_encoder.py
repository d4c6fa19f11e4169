import json
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

import trajdist
from tests.models.transformers_models import MEAN, SETTINGS_BY_MODEL_TYPE, STD, save_model
from tests.support import build_smoke_config, invoke_cli, train_in_process
from tests.training.recording import use_recordings
from trajdist.artifacts.weights import read_model, read_model_info
from trajdist.config.schema import EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.inference.saliency import compute_heat_maps
from trajdist.models.encoders.backbone import Backbone
from trajdist.tasks import build_task
from trajdist.training.execution import is_graph_capturable
from trajdist.training.initialization import build_initial_model
from trajdist.training.optimizer import build_optimizer
from trajdist.training.setup import open_training_data


def load_backbone(directory, image_size=32, **settings):
    config = EncoderConfig(backbone=f"local-dir:{directory}", **settings)
    return Backbone(config, image_size, download_weights=True)


def build_overrides(name):
    return {"snapshot.backbone": name, "snapshot.pretrained": True, "snapshot.options": "{}"}


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("model_type", SETTINGS_BY_MODEL_TYPE)
def test_training_features_match_transformers_in_evaluation_mode(tmp_path, model_type):
    model = save_model(tmp_path, model_type)
    is_vit = model_type in ("vit", "vit_mae")
    for size, settings in [(32, {}), (48, {"weights": tmp_path / "model.safetensors"})]:
        backbone = load_backbone(tmp_path, size, **settings).train()
        images = torch.rand(2, 3, size, size)
        output = model(
            (images - MEAN) / STD, **{"interpolate_pos_encoding": True} if is_vit else {}
        )
        expected = output.last_hidden_state[:, 0] if is_vit else output.pooler_output.flatten(1)
        torch.testing.assert_close(backbone(images), expected, rtol=1e-4, atol=1e-4)
        assert torch.equal(backbone(images), backbone(images))
        assert is_graph_capturable(backbone, size)
        assert not backbone.net.model.use_kernels  # those are downloaded code


@pytest.mark.slow
def test_published_dinov2_matches_transformers():
    import transformers

    name = "facebook/dinov2-small"
    try:
        model = transformers.AutoModel.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} is neither cached nor reachable")
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = torch.randint(256, (1, 3, 112, 112), dtype=torch.uint8)
    inputs = processor(pixels, do_resize=False, do_center_crop=False, return_tensors="pt")
    backbone = Backbone(EncoderConfig(backbone=f"hf-hub:{name}"), 112, download_weights=True)
    expected = model(**inputs).pooler_output
    torch.testing.assert_close(backbone(pixels / 255), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model_type", ["dinov3_vit", "vit", "resnet"])
def test_layer_decay_checkpointing_and_heat_maps(cohort, tmp_path, model_type):
    save_model(tmp_path, model_type)
    overrides = build_overrides(f"local-dir:{tmp_path}") | {"train.layer_decay": 0.5}
    config = build_smoke_config(cohort, overrides=overrides)
    model = build_initial_model(config, open_training_data(config))
    backbone = model.snapshot.backbone
    groups = build_optimizer(model, config.train).param_groups
    scales = {w: group["peak_lr"] / config.train.lr for group in groups for w in group["params"]}
    scales = [scales[weight] for weight in backbone.parameters()]
    depth_count = 4 if model_type == "resnet" else 5  # the stem, 3 blocks and a ViT's final norm
    assert scales == sorted(scales)
    assert sorted(set(scales)) == [0.5**depth for depth in reversed(range(depth_count))]

    images = [np.random.default_rng(0).integers(0, 256, (1, 72, 72), np.uint8)]
    (heat_map,) = compute_heat_maps(model.snapshot, model.spec, build_task(model.spec), images)
    assert heat_map.shape == (72, 72) and heat_map.max() == 1 and heat_map.min() < 0.5

    if model_type != "resnet":
        model.enable_activation_checkpointing()
        calls = []
        backbone.net.get_submodule(
            backbone.net.feature_info[0]["module"]
        ).register_forward_pre_hook(lambda *_: calls.append(1))
        backbone(torch.rand(1, 3, 64, 64)).sum().backward()
        assert len(calls) == 2


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        (
            {"num_hidden_layers": 4, "out_features": None, "out_indices": None},
            {},
            "missing from the weights: encoder.layer.3",
        ),
        ({}, {"options": {"num_hidden_layers": 2}}, "not in the backbone: encoder.layer.2"),
        ({"mlp_ratio": 2}, {}, "with another shape: encoder.layer.0.mlp"),
        ({}, {"options": {"depth": 2}}, "has no depth"),
        ({"model_type": "mine", "auto_map": {"AutoModel": "a.B"}}, {}, "code is never run"),
        ({"model_type": "bert"}, {}, "not an image encoder"),
    ],
)
def test_invalid_model_is_rejected(tmp_path, changes, settings, message):
    save_model(tmp_path, "dinov2")
    update_json(tmp_path / "config.json", **changes)
    with pytest.raises(TrajdistError, match=message):
        load_backbone(tmp_path, **settings)


def test_normalization_is_never_guessed(tmp_path):
    save_model(tmp_path, "dinov2")
    backbone = load_backbone(tmp_path, mean=0.25)
    assert (backbone.mean == 0.25).all() and (backbone.std == STD).all()
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(TrajdistError, match="Set `mean` and `std`"):
        load_backbone(tmp_path)


def test_missing_library_and_renamed_keys_name_the_remedy(tmp_path, monkeypatch):
    save_model(tmp_path, "dinov2")
    backbone = load_backbone(tmp_path)
    weights = {key.replace("norm1", "old"): value for key, value in backbone.state_dict().items()}
    with pytest.raises(TrajdistError, match="Install transformers==5"):
        backbone.load_state_dict(weights, strict=False)
    monkeypatch.setattr("trajdist.models.encoders.transformers_encoder.find_spec", lambda _: None)
    with pytest.raises(TrajdistError, match=r"\[transformers\] extra"):
        load_backbone(tmp_path)


def create_cached_repository(cache_directory, name):
    """Return the directory from which an offline Hub client reads the files of `test/NAME`."""
    repository, commit = cache_directory / f"models--test--{name}", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    (repository / "snapshots" / commit).mkdir(parents=True)
    return repository / "snapshots" / commit


@pytest.mark.slow
def test_hub_run_with_lora_needs_no_cache_after_it_starts(cohort, tmp_path, monkeypatch, capsys):
    cache_directory = tmp_path / "hub"
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = create_cached_repository(cache_directory, "dinov3")
    save_model(source, "dinov3_vit")
    update_json(source / "config.json", _name_or_path=str(source))
    source = create_cached_repository(cache_directory, "resnet")
    resnet = timm.create_model("test_resnet", channels=(8, 8, 8, 8))
    save_file(resnet.state_dict(), source / "model.safetensors")
    description = {"architecture": "test_resnet", "model_args": {"channels": [8, 8, 8, 8]}}
    description["pretrained_cfg"] = resnet.pretrained_cfg
    (source / "config.json").write_text(json.dumps(description))
    overrides = build_overrides("hf-hub:test/dinov3") | {
        "snapshot.lora_rank": 2,
        "snapshot.frozen_blocks": 2,
        "temporal.backbone": "hf-hub:test/resnet",
        "temporal.pretrained": True,
        "data.image_size": 40,
        "train.steps": 2,
    }
    run = train_in_process(build_smoke_config(cohort, tmp_path / "run", overrides))
    shutil.rmtree(cache_directory)
    with ExitStack() as exit_stack:
        use_recordings(exit_stack)  # the resumed step is replayed as a CUDA graph would be
        train_in_process(build_smoke_config(cohort, run, overrides | {"train.steps": 3}))
    assert "Execution: CUDA graphs" in capsys.readouterr().out

    path = run / "model.safetensors"
    model_info = read_model_info(path)
    assert (model_info.step, model_info.format_version) == (3, 3)
    assert any("lora_B" in key and tensor.any() for key, tensor in load_file(path).items())
    monkeypatch.setattr("trajdist.models.encoders.fine_tuning.find_spec", lambda _: None)
    assert read_model(path).temporal.backbone.width == 8
    invoke_cli("evaluate", run)
    assert 0 < trajdist.load(run)(np.zeros((72, 72), np.uint8)) < 1
    invoke_cli("export", run, "--out", tmp_path / "model.onnx")  # checks onnxruntime's outputs
    assert b"lora_" not in (tmp_path / "model.onnx").read_bytes()
    for file in [path, *tmp_path.glob("model*")]:
        assert tmp_path.name.encode() not in file.read_bytes()
