"""A model's description, which is stored with its weights.

The field names in this module are JSON keys in every model file, so they must not be renamed.
"""

from typing import Any

from pydantic import BaseModel, field_serializer

from trajdist.config.schema import EncoderConfig, SnapshotConfig, TemporalConfig
from trajdist.imaging.depth import VERSION_1_DEPTH_MAPPING, DepthMapping
from trajdist.imaging.preprocessing import NO_PREPROCESSING, Preprocessing

# Readers of format versions 1 and 2 reject these keys, so they are stored only if they are set.
VERSION_3_ENCODER_KEYS = frozenset(
    {"mean", "std", "frozen_blocks", "lora_rank", "lora_alpha", "lora_layers", "architecture"}
)


class InputScale(BaseModel):
    """The statistics that standardize one measurement, computed on the training split.

    Attributes:
        name: The name of the measurement.
        lowest: The lower bound to which values are clipped.
        highest: The upper bound to which values are clipped.
        mean: The mean of the clipped values.
        spread: Their standard deviation. If it is 0, the model ignores the measurement.
    """

    name: str
    lowest: float
    highest: float
    mean: float
    spread: float


class EarlyWarningSpec(BaseModel):
    """The inputs of an early-warning model.

    Attributes:
        has_images: Whether the model reads images.
        inputs: The statistics of each measurement, in the order in which the model reads them.
        window: The maximum number of visits from which one risk is computed.
        reading: The pack options that name the manifest's columns, for reading new histories.
    """

    has_images: bool
    inputs: list[InputScale]
    window: int
    reading: dict[str, Any]


class Calibration(BaseModel):
    """The calibration that was fitted on the validation split.

    Calibrated logits are `logits / temperature + intercepts`.

    Attributes:
        temperature: The divisor of all logits.
        intercepts: One offset for each logit. An empty list means zeros.
        thresholds: The decision threshold on the probability of each class or finding, by name.
    """

    temperature: float = 1
    intercepts: list[float] = []
    thresholds: dict[str, float] = {}


class PluginComponent(BaseModel):
    """A component of a model that a plugin registered."""

    name: str
    plugin: str  # the module's name, which is shown in error messages and never imported


class ModelSpec(BaseModel):
    """The settings that rebuild a model and preprocess its inputs, without its cohort or config.

    Attributes:
        objective: The registered name of the objective, which determines the model class.
        snapshot: The settings of the snapshot branch.
        temporal: The settings of the trajectory branch.
        dim: The embedding width.
        image_size: The side of the model's input images, in pixels.
        stored_size: The side of the training cohort's packed images, in pixels.
        median_gap: The median time between consecutive visits in the training split.
        times_are_days: Whether the time unit is known to be days, as it is for dates.
        task: The label format that the cohort was packed for.
        classes: The names of the classes or findings.
        finding: The finding that a binary task detects, if it has a name.
        label_scope: "outcome" if a label describes a whole series, "visit" if one visit, or
            "horizon" if the time that follows one visit.
        fitted: The parameters that the task fitted to the training labels.
        logits: The number of logits of each prediction head.
        histories: The inputs of an early-warning model, or None for any other model.
        feature_widths: The widths of the precomputed snapshot and trajectory features that replace
            the two backbones in a study, or None.
        label_name: The name of the predicted quantity, if recorded.
        horizon: The value of `data.horizon`, if the model predicts findings within it.
        depth_mapping: The conversion of images with more than 8 bits per channel.
        depends_on_mapping: Whether any training image depended on `depth_mapping`, or None if that
            was not recorded.
        custom_task: A registered task that replaces the built-in one for `task`.
        plugin_components: The components that plugins provide, by the config key that selects each.
        preprocessing: The rule by which `pack` cropped, windowed and sliced the training images.
        has_slice_positions: Whether the images are slices, whose positions the visit pooling reads.
        input_feature_width: The width of the feature vectors that the training cohort has instead
            of images, or None. The model then has no backbones.
        visit_columns: For a model of visits, the columns that grouped the training rows into
            visits, by pack option. An option that had its default or "none" is omitted.
    """

    objective: str = "joint"
    snapshot: SnapshotConfig
    temporal: TemporalConfig
    dim: int
    image_size: int
    stored_size: int
    median_gap: float
    times_are_days: bool
    task: str
    classes: list[str]
    finding: str | None
    label_scope: str = "outcome"
    fitted: list[float]
    logits: int
    histories: EarlyWarningSpec | None = None
    feature_widths: tuple[int, ...] | None = None
    label_name: str | None = None
    horizon: float | None = None
    depth_mapping: DepthMapping = VERSION_1_DEPTH_MAPPING
    depends_on_mapping: bool | None = None
    custom_task: str | None = None
    plugin_components: dict[str, PluginComponent] = {}
    preprocessing: Preprocessing = NO_PREPROCESSING
    has_slice_positions: bool = False
    input_feature_width: int | None = None
    visit_columns: dict[str, str] = {}

    @field_serializer("snapshot", "temporal")
    def _serialize_encoder(self, encoder: EncoderConfig) -> dict[str, Any]:
        """Return the settings to store. The local path in `weights` is never among them."""
        settings = encoder.model_dump() | {"pretrained": encoder.is_pretrained}
        settings["architecture"] = encoder.architecture and encoder.architecture.model_dump()
        return {
            key: value
            for key, value in settings.items()
            if key != "weights" and (value or key not in VERSION_3_ENCODER_KEYS)
        }

    @property
    def has_version_3_keys(self) -> bool:
        """Whether either encoder sets one of `VERSION_3_ENCODER_KEYS`."""
        encoders = (self.snapshot, self.temporal)
        return any(getattr(encoder, key) for encoder in encoders for key in VERSION_3_ENCODER_KEYS)

    @property
    def pools_visits(self) -> bool:
        """Whether the snapshot branch pools all images of a visit into one prediction."""
        return self.snapshot.unit == "visit"

    @property
    def reads_features(self) -> bool:
        """Whether a batch holds feature vectors instead of pixels, from a cohort or a cache."""
        return bool(self.input_feature_width or self.feature_widths)

    @property
    def is_early_warning(self) -> bool:
        """Whether the model predicts a risk at every visit of a history."""
        return self.histories is not None

    @property
    def has_images(self) -> bool:
        """Whether the model reads images. An early warning may read only measurements."""
        return self.histories is None or self.histories.has_images

    @property
    def predicted_name(self) -> str | None:
        """The name of what is predicted, or None if the model does not record one."""
        return self.label_name or self.finding
