"""Tiny models in transformers' format, with random weights."""

import json

import torch

MEAN, STD = 0.4, 0.3
VIT_SIZE = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "image_size": 32,
    "patch_size": 8,
}
SETTINGS_BY_MODEL_TYPE = {
    "dinov2": VIT_SIZE | {"mlp_ratio": 1, "drop_path_rate": 0.3},
    "dinov3_vit": VIT_SIZE | {"num_register_tokens": 4, "pos_embed_rescale": 2.0},
    "vit": VIT_SIZE | {"hidden_dropout_prob": 0.1},
    "vit_mae": VIT_SIZE | {"mask_ratio": 0.0},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.6, "hidden_dim": 128},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]},
}


def save_model(directory, model_type, **overrides):
    """Write a model and its image processor's settings, and return the model in evaluation mode."""
    import transformers  # slow, and only these tests need it

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        model_type, **SETTINGS_BY_MODEL_TYPE[model_type] | overrides
    )
    model = transformers.AutoModel.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)  # so that none equals its default
    model.save_pretrained(directory)
    processor = {"image_mean": [MEAN] * 3, "image_std": [STD] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return model.eval()
