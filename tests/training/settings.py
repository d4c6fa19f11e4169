"""Config overrides that the equivalence tests and the static-step tests share."""

STEPS = 5
GRADIENT_CLIP = 0.5
COMMON_SETTINGS = {
    "seed": 0,
    "data.image_size": 32,
    "data.max_visits": 6,
    "data.workers": 0,
    "temporal.batch_norm": "frozen",
    "temporal.dilations": [1, 2],
    "align.weight": 4,
    "train.steps": STEPS,
    "train.batch_size": 4,
    "train.clip": GRADIENT_CLIP,
    "train.class_weights": "balanced",
    "train.backbone_lr_scale": 0.5,
    "train.tf32": False,
    "train.compile": False,  # on a GPU, compilation would add half a minute to each case
    "checkpoint.every": 2,
    "checkpoint.keep": 3,
}
# The settings of each optimizer.
OPTIMIZER_SETTINGS = {
    "sgd": {"train.optimizer": "sgd", "train.lr": 0.05},
    "adamw": {"train.optimizer": "adamw"},
}
# The largest accepted distance between two runs' weights, relative to the norm of the update.
TOLERANCE = {"sgd": 1e-4, "adamw": 1e-3}

ALL_TEMPORAL_OPTIONS = {
    "temporal.causal": True,
    "temporal.scaled": True,
    "temporal.time_encoding": True,
    "temporal.time_decay": True,
    "temporal.image_pooling": "gated",
    "temporal.pooling": "monotonic",
}
# The CPU kernels apply only from an `embed_dim` of 128.
WIDE_VIT_OPTIONS = "{embed_dim: 128, depth: 2, num_heads: 2, mlp_ratio: 1}"

# The keys of the `objective_settings` fixture that change the objective or the model.
OBJECTIVES = [
    "pretraining",
    "trajectory",
    "early_warning",
    "measurements",
    "frozen",
    "heads",
    "wide",
]
