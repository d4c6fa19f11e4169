"""Each file of configs/backbones, with a small random model in its publisher's layout."""

import argparse

import pytest
import timm
import torch

from tests.models.transformers_models import save_model
from tests.support import REPOSITORY_ROOT
from trajdist.config.loading import load_config
from trajdist.training.initialization import build_initial_model
from trajdist.training.setup import open_training_data

VIT_OPTIONS = {"embed_dim": 16, "num_heads": 1}


def build_backbone(cohort, name, overrides):
    overrides |= {"data.path": cohort.location, "data.image_size": 32, "align.dim": 8}
    config = load_config(REPOSITORY_ROOT / f"configs/backbones/{name}.yaml", overrides)
    return build_initial_model(config, open_training_data(config)).snapshot.backbone


@pytest.mark.parametrize(("name", "model_type"), [("dinov3", "dinov3_vit"), ("rad-dino", "dinov2")])
def test_transformers_config(cohort, tmp_path, name, model_type):
    model = save_model(tmp_path, model_type, num_hidden_layers=12)
    backbone = build_backbone(cohort, name, {"snapshot.backbone": f"local-dir:{tmp_path}"})
    images = torch.rand(1, 3, 32, 32)
    expected = model((images - backbone.mean) / backbone.std).pooler_output
    torch.testing.assert_close(backbone(images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["retfound", "uni"])
def test_timm_config(cohort, tmp_path, name):
    options = VIT_OPTIONS | {"init_values": 0.5 if name == "uni" else None}
    model = timm.create_model("vit_large_patch16_224", num_classes=0, img_size=32, **options)
    checkpoint = model.state_dict()
    if name == "retfound":  # a masked autoencoder's training checkpoint
        decoder = {"mask_token": torch.ones(1, 1, 8), "decoder_pos_embed": torch.ones(1, 5, 8)}
        checkpoint = {"model": checkpoint | decoder, "args": argparse.Namespace(), "epoch": 800}
    torch.save(checkpoint, tmp_path / "weights.bin")
    overrides = {f"snapshot.options.{key}": value for key, value in VIT_OPTIONS.items()}
    backbone = build_backbone(
        cohort, name, overrides | {"snapshot.weights": tmp_path / "weights.bin"}
    )
    images = torch.rand(1, 3, 32, 32)
    mean = torch.tensor(timm.data.IMAGENET_DEFAULT_MEAN).view(3, 1, 1)
    std = torch.tensor(timm.data.IMAGENET_DEFAULT_STD).view(3, 1, 1)
    torch.testing.assert_close(backbone(images), model((images - mean) / std), rtol=1e-4, atol=1e-4)
