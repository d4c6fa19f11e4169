import argparse
import json

import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.layers import resample_abs_pos_embed
from torch import nn

from tests.support import build_smoke_config, train_in_process
from trajdist.artifacts.feature_cache import FeatureCache
from trajdist.artifacts.weights import read_model, read_model_info
from trajdist.config.schema import EncoderConfig
from trajdist.errors import TrajdistError
from trajdist.experiments.design import StudyDesign
from trajdist.models.encoders.backbone import Backbone
from trajdist.models.encoders.local_weights import load_plugin_weights
from trajdist.reporting.methods import _describe_encoder
from trajdist.training.initialization import build_initial_model
from trajdist.training.setup import open_training_data

VIT_NAME = "vit_tiny_patch16_224"
VIT_OPTIONS = {"embed_dim": 48, "depth": 2, "num_heads": 2}  # as in configs/smoke.yaml
IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def create_vit(**options):
    return timm.create_model(VIT_NAME, **{"img_size": 64, "num_classes": 0} | VIT_OPTIONS | options)


def load_backbone(path, name=VIT_NAME, options=VIT_OPTIONS, **settings):
    config = EncoderConfig(backbone=name, options=options, weights=path, **settings)
    return Backbone(config, 64, download_weights=True)


def add_prefix(prefix, weights):
    return {prefix + key: tensor for key, tensor in weights.items()}


def assert_same_features(backbone, model, mean=0.5, std=0.5):
    expected = model.eval()((IMAGES - mean) / std)
    torch.testing.assert_close(backbone(IMAGES), expected, rtol=1e-4, atol=1e-4)


WRAPPERS = {
    "plain": lambda weights: weights,
    "ddp": lambda weights: {"state_dict": add_prefix("module.", weights), "epoch": 3},
    "lightning": lambda weights: {"state_dict": add_prefix("model.backbone.", weights)},
    "classifier": lambda weights: weights | {"head.weight": torch.ones(5, 48)},
    "mae": lambda weights: {
        "model": weights | {"mask_token": torch.ones(1, 1, 8), "decoder_pred.bias": torch.ones(8)},
        "args": argparse.Namespace(lr=1),
    },
    "dino": lambda weights: {
        "student": {f"module.backbone.{key}": -tensor for key, tensor in weights.items()},
        "teacher": add_prefix("backbone.", weights) | {"head.mlp.0.bias": torch.ones(8)},
    },
    "dinov2": lambda weights: {
        "teacher": {
            f"backbone.{key}".replace("blocks.", "blocks.0."): tensor
            for key, tensor in (weights | {"mask_token": torch.ones(1, 48)}).items()
        }
    },
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_checkpoint_wrappers_are_removed(tmp_path, wrapper):
    model = create_vit()
    torch.save(WRAPPERS[wrapper](model.state_dict()), tmp_path / "weights.pth")
    assert_same_features(load_backbone(tmp_path / "weights.pth", pretrained=False), model)


def test_position_embeddings_are_resized_and_normalization_can_be_set(tmp_path):
    weights = create_vit(img_size=96).state_dict()
    save_file(weights, tmp_path / "blob")
    (tmp_path / "model.safetensors").symlink_to(tmp_path / "blob")  # as in the Hub's cache
    model = create_vit()
    model.load_state_dict(
        weights | {"pos_embed": resample_abs_pos_embed(weights["pos_embed"], [4, 4])}
    )
    backbone = load_backbone(tmp_path / "model.safetensors", mean=[0.1, 0.2, 0.3], std=0.25)
    assert_same_features(backbone, model, torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1), 0.25)


def test_default_normalization_of_a_file_is_logged(tmp_path, capsys):
    save_file(create_vit().state_dict(), path := tmp_path / "weights.safetensors")
    load_backbone(path, mean=0.25)
    assert "mean=[0.25, 0.25, 0.25] and std=[0.5, 0.5, 0.5]" in capsys.readouterr().out
    load_backbone(path, mean=0.25, std=0.25)
    assert not capsys.readouterr().out


def test_batch_norm_statistics_are_kept_without_pretrained(tmp_path):
    model = timm.create_model("test_resnet", zero_init_last=False)
    model(3 * IMAGES)
    save_file(model.state_dict(), tmp_path / "weights.safetensors")
    model.reset_classifier(0)
    backbone = load_backbone(tmp_path / "weights.safetensors", "test_resnet", {}, pretrained=False)
    assert_same_features(backbone, model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 1}, "12 missing from the weights: blocks.1.attn.proj.bias"),
        ({"depth": 3}, "12 not in the backbone: blocks.2.attn.proj.bias"),
        ({"init_values": 0.1}, "4 not in the backbone: blocks.0.ls1.gamma"),
        ({"pre_norm": True}, "not in the backbone: norm_pre.bias"),
        ({"mlp_ratio": 2}, "6 with another shape: blocks.0.mlp.fc1.bias"),
    ],
)
def test_mismatch_lists_the_keys(tmp_path, options, message):
    save_file(create_vit(**options).state_dict(), tmp_path / "weights.safetensors")
    with pytest.raises(TrajdistError, match=message):
        load_backbone(tmp_path / "weights.safetensors")


@pytest.mark.parametrize(
    ("contents", "message"),
    [(nn.Linear(1, 1), "weights_only"), ({"epoch": 1}, "no tensors"), ([1], "cannot read")],
)
def test_file_without_a_state_dict_is_rejected(tmp_path, contents, message):
    torch.save(contents, tmp_path / "weights.pth")
    with pytest.raises(TrajdistError, match=message):
        load_backbone(tmp_path / "weights.pth")


def test_plugin_encoder_loads_only_matching_weights(tmp_path):
    source, network = nn.Linear(2, 3), nn.Linear(2, 3)
    torch.save({"model": source.state_dict()}, tmp_path / "weights.pth")
    load_plugin_weights(network, tmp_path / "weights.pth", "mine")
    assert torch.equal(network.weight, source.weight)
    with pytest.raises(TrajdistError, match="1 with another shape: weight"):
        load_plugin_weights(nn.Linear(4, 3), tmp_path / "weights.pth", "mine")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"snapshot.weights": "absent.pth"}, "absent.pth is not a file"),
        ({"snapshot.backbone": "local-dir:absent"}, "absent, which is not a directory"),
        ({"temporal.backbone": "shared", "temporal.lora_rank": 2}, "lora_rank has no effect"),
        ({"snapshot.lora_rank": 2, "train.freeze": "[snapshot.backbone]"}, "lora_rank=0"),
        ({"snapshot.options.pretrained_cfg_overlay.file": "a.pth"}, "would ignore"),
        ({"snapshot.std": 0}, "greater than 0"),
        ({"snapshot.architecture": "null"}, "unknown settings"),
    ],
)
def test_invalid_settings_are_rejected(cohort, overrides, message):
    with pytest.raises(TrajdistError, match=message):
        config = build_smoke_config(cohort, overrides=overrides)
        build_initial_model(config, open_training_data(config))


def test_cache_key_and_study_fingerprints_follow_the_contents(cohort, tmp_path):
    path = tmp_path / "weights.safetensors"
    design = StudyDesign(build_smoke_config(cohort, tmp_path / "study", {"snapshot.weights": path}))
    cache_directories = set()
    for is_first in (True, False):
        save_file(create_vit().state_dict(), path)
        cache_directories.add(FeatureCache(tmp_path, load_backbone(path), 64, False).directory)
        if is_first:
            design.save_metadata([cohort])
            assert not list(design._find_resume_conflicts([cohort]))
    assert len(cache_directories) == 2
    assert "a backbone's file" in next(design._find_resume_conflicts([cohort]))


@pytest.mark.slow
def test_run_needs_no_source_after_it_starts_and_stores_no_path(cohort, tmp_path):
    sources = tmp_path / "sources"
    sources.mkdir()
    save_file(create_vit().state_dict(), sources / "vit.safetensors")
    resnet = timm.create_model("test_resnet", zero_init_last=False)
    save_file(resnet.state_dict(), sources / "model.safetensors")
    pretrained_config = resnet.pretrained_cfg | {"mean": [0.25] * 3, "file": str(sources)}
    description = {"architecture": "test_resnet", "pretrained_cfg": pretrained_config}
    (sources / "config.json").write_text(json.dumps(description))
    overrides = {
        "snapshot.weights": sources / "vit.safetensors",
        "temporal.backbone": f"local-dir:{sources}",
        "temporal.pretrained": True,
        "train.freeze": "[temporal.backbone]",
        "train.steps": 1,
    }
    run = train_in_process(build_smoke_config(cohort, tmp_path / "run", overrides))
    sources.rename(tmp_path / "moved")
    train_in_process(build_smoke_config(cohort, run, overrides | {"train.steps": 2}))

    path = run / "model.safetensors"
    assert read_model_info(path).step == 2
    assert tmp_path.name.encode() not in path.read_bytes()
    resnet.reset_classifier(0)
    std = torch.tensor(pretrained_config["std"]).view(3, 1, 1)
    assert_same_features(read_model(path).temporal.backbone, resnet, 0.25, std)
    overrides |= {"init.snapshot": run, "init.temporal": run}
    config = build_smoke_config(cohort, overrides=overrides)
    spec = build_initial_model(config, open_training_data(config)).spec
    assert spec.temporal.architecture
    assert _describe_encoder(config, spec, "temporal").startswith("test_resnet (initialized from")


def test_local_weights_need_no_newer_model_format(cohort, tmp_path):
    save_file(create_vit().state_dict(), tmp_path / "vit.safetensors")
    config = build_smoke_config(
        cohort, overrides={"snapshot.weights": tmp_path / "vit.safetensors"}
    )
    spec = build_initial_model(config, open_training_data(config)).spec
    version_2_keys = "backbone pretrained options drop_path batch_norm unit image_pooling"
    assert list(spec.model_dump()["snapshot"]) == version_2_keys.split()
    assert spec.snapshot.freezes_batch_norm and not spec.has_version_3_keys
