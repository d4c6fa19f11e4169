"""The checks of a sweep's trials, which find an invalid grid point before any trial trains."""

from functools import cache
from typing import Any

from trajdist.cohort.reader import Cohort
from trajdist.config.schema import Config
from trajdist.data.mixture import TrainingData
from trajdist.errors import TrajdistError
from trajdist.metrics.populations import resolve_primary_metric
from trajdist.models.base import Model
from trajdist.registry import OBJECTIVES
from trajdist.tasks import build_task
from trajdist.tasks.class_weights import compute_class_weights
from trajdist.training.cached_features import check_feature_cache_settings
from trajdist.training.encoder_settings import list_encoder_files
from trajdist.training.initialization import build_initial_model, resolve_init_sources
from trajdist.training.optimizer import build_optimizer
from trajdist.training.setup import open_checked_training_data
from trajdist.utils.files import compute_sha256

# Building the model and its optimizer succeeds or fails independently of these keys.
MODEL_NEUTRAL_KEYS: dict[str, Any] = {
    "out": True,
    "seed": True,
    "train": {"lr", "backbone_lr_scale", "weight_decay", "warmup", "steps", "epochs", "batch_size"},
}


class TrialChecker:
    """Checks trials, and builds one model for all trials that differ in `MODEL_NEUTRAL_KEYS`."""

    def __init__(self) -> None:
        self._cache_support_by_model: dict[str, bool] = {}
        self._hash_file = cache(compute_sha256)
        self._read_cohort_fingerprint = cache(lambda location: Cohort(location).fingerprint)

    def check_trial(self, config: Config, download: bool = True) -> bool:
        """Run the start-up checks of `train`, and check that the trial will have a score.

        Args:
            config: The trial's config.
            download: Whether to download the backbones' pretrained weights too.

        Returns:
            Whether training on cached features is equivalent to training on images.

        Raises:
            TrajdistError: If the trial could not start, or has no labelled validation patients.
        """
        if config.train.strategy not in (None, "ddp"):
            raise TrajdistError(
                f"remove train.strategy={config.train.strategy}: each trial uses one device"
            )
        training_data = open_checked_training_data(config)
        _check_selection_data(config, training_data)
        compute_class_weights(training_data.sources, config.train, training_data.pools_visits)
        model_id = serialize_model_settings(config)
        if model_id not in self._cache_support_by_model:
            model = build_frozen_model(config, training_data, download)
            resolve_primary_metric(build_task(model.spec), config.validation)
            build_optimizer(model, config.train)  # raises if `train.layer_decay` cannot apply
            self._cache_support_by_model[model_id] = _supports_feature_cache(config, model)
        return self._cache_support_by_model[model_id]

    def compute_fingerprints(self, config: Config) -> list[str]:
        """Return the fingerprint of each cohort, and the SHA-256 of each initial weights file."""
        weights_paths = [source.weights_path for source in resolve_init_sources(config)]
        # `check_trial` reports a missing file, with the key that names it.
        weights_paths += [path for path in list_encoder_files(config) if path.is_file()]
        return [
            *map(self._read_cohort_fingerprint, config.data.cohort_paths),
            *map(self._hash_file, weights_paths),
        ]


def serialize_model_settings(config: Config) -> str:
    """Return a string that is equal for configs that differ only in `MODEL_NEUTRAL_KEYS`."""
    return config.model_dump_json(exclude=MODEL_NEUTRAL_KEYS)


def build_frozen_model(config: Config, training_data: TrainingData, download: bool = True) -> Model:
    """Build a trial's initial model on the CPU, and apply `train.freeze`."""
    model = build_initial_model(config, training_data, download)
    for module_name in config.train.freeze:
        model.freeze_submodule(module_name)
    model.freeze_unused_parameters()
    return model


def _check_selection_data(config: Config, training_data: TrainingData) -> None:
    """Raise unless validation will give the trial a selection score."""
    objective_name, cohort = training_data.objective_name, training_data.main_cohort
    if OBJECTIVES[objective_name].uses_linear_probe:
        raise TrajdistError(
            f"objective={objective_name} has no validation score to select by. Pretrain each "
            "candidate, and sweep 'init.snapshot=[RUN,RUN]' with a supervised objective."
        )
    if not cohort.has_label[training_data.validation_patients].any():
        split = "the val split" if config.data.fold is None else f"fold {config.data.fold}"
        raise TrajdistError(
            f"a sweep selects on validation patients, but {split} of {cohort.location} has no "
            "labelled patient. Pack the cohort with --val, or choose a fold with data.fold."
        )


def _supports_feature_cache(config: Config, model: Model) -> bool:
    """Return whether the trial could use a feature cache. Raise if it sets one, and cannot."""
    try:
        check_feature_cache_settings(config, model)
    except TrajdistError:
        if config.data.feature_cache:
            raise
        return False
    return True
