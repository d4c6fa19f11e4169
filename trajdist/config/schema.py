"""Every setting and its default. docs/configuration.md explains them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from trajdist.config.fields import (
    LOCAL_DIRECTORY_PREFIX,
    AbsolutePath,
    BackboneName,
    BaseConfig,
    ChannelValues,
    CohortLocation,
    Fraction,
    NameList,
    PluginList,
    ResolvedPath,
)

CohortUsage = Literal["both", "snapshots", "trajectories"]
StrategyName = Literal["ddp", "zero1", "zero2", "zero3"]
Population = Literal["all", "first"]

SHARED_BACKBONE = "shared"  # the `temporal.backbone` that reuses the snapshot branch's features
DEFAULT_EPOCHS = 10
DEFAULT_ORDER_WEIGHTS = {"paired": 1.0, "cross_visit": 0.2}  # by align.method; otherwise 0
DEFAULT_ALIGN_WARMUP_FRACTION = 0.3

# These settings never affect the result of a run, so a resumed run may change them.
HARDWARE_KEYS = frozenset(
    {
        "out",
        "data.path",
        "data.workers",
        "data.stage",
        "data.feature_cache",
        "train.timeout_minutes",
        "checkpoint.minutes",
        "train.micro_batch",
        "train.strategy",
        "train.compile",
        "train.cuda_graphs",
        "train.pad_batches",
        "train.deterministic",
        "log.profile",
        "train.activation_checkpointing",
        "checkpoint.every",
        "checkpoint.keep",
        "log.every",
        "log.trackers",
        "plugins",
        "callbacks",
        "study.methods",
        "study.seeds",
        "study.label_multiples",
        "study.workers",
    }
)


class ExtraCohortConfig(BaseConfig):
    """An item of `data.extra`: another training cohort, and its fraction of each batch."""

    path: CohortLocation
    share: Annotated[float, Field(gt=0, lt=1)]
    use: CohortUsage = "both"


class DataConfig(BaseConfig):
    """The `data` section: the cohorts, the selection of patients, and the loader."""

    path: CohortLocation
    use: CohortUsage = "both"
    extra: list[ExtraCohortConfig] = []
    fold: NonNegativeInt | None = None
    patients: PositiveInt | None = None
    labelled_patients: PositiveInt | None = None
    min_visits: PositiveInt | None = None
    first_visits: PositiveInt | None = None
    horizon: PositiveFloat | None = None
    feature_cache: ResolvedPath | None = None
    workers: NonNegativeInt | None = None
    stage: str | None = None
    max_visits: Annotated[int, Field(ge=2)] = 16
    max_visit_images: PositiveInt | None = None
    image_size: Annotated[int, Field(ge=16)] = 224

    @property
    def cohort_usages(self) -> list[CohortUsage]:
        """The usage of each cohort, the main one first."""
        return [self.use, *(extra.use for extra in self.extra)]

    @property
    def cohort_paths(self) -> list[str]:
        """The location of each cohort, the main one first."""
        return [self.path, *(extra.path for extra in self.extra)]


class AugmentConfig(BaseConfig):
    """The `augment` section: the maximum of each random change. 0 disables that change."""

    zoom: Fraction = 0.15
    rotate: Annotated[float, Field(ge=0, le=180)] = 10.0
    shift: Fraction = 0.05
    brightness: Fraction = 0.1
    contrast: Fraction = 0.2
    gamma: Fraction = 0.2
    flip: bool = False


class Architecture(BaseConfig):
    """The description that rebuilds an `hf-hub:` or `local-dir:` backbone without its source.

    Attributes:
        library: The library that implements the model.
        library_version: Its version when the run started.
        config: The model's `config.json`, without paths and class names.
    """

    library: Literal["timm", "transformers"]
    library_version: str
    config: dict[str, Any]


class EncoderConfig(BaseConfig):
    """The settings of the image encoder, which both branches have.

    `architecture` is not a setting. A run fills it in, and only model files store it.
    """

    backbone: BackboneName
    pretrained: bool = True
    weights: AbsolutePath | None = None
    mean: ChannelValues[float] | None = None
    std: ChannelValues[PositiveFloat] | None = None
    options: dict[str, Any] = {}
    drop_path: Fraction = 0.0
    batch_norm: Literal["auto", "frozen", "group"] = "auto"
    frozen_blocks: NonNegativeInt = 0
    lora_rank: NonNegativeInt = 0
    lora_alpha: PositiveFloat | None = None
    lora_layers: NameList = []
    architecture: Architecture | None = Field(default=None, exclude=True)

    @property
    def is_pretrained(self) -> bool:
        """Whether the encoder starts from trained weights, either published or from `weights`."""
        return self.pretrained or self.weights is not None

    @property
    def local_directory(self) -> Path | None:
        """The directory that a `local-dir:` backbone names, or None for any other backbone."""
        is_local = self.backbone.startswith(LOCAL_DIRECTORY_PREFIX)
        return Path(self.backbone.removeprefix(LOCAL_DIRECTORY_PREFIX)) if is_local else None

    @property
    def freezes_batch_norm(self) -> bool:
        """Whether BatchNorm layers are frozen, as opposed to replaced by GroupNorm."""
        return self.is_pretrained if self.batch_norm == "auto" else self.batch_norm == "frozen"


class SnapshotConfig(EncoderConfig):
    """The `snapshot` section: the branch that encodes a single image, or a single visit."""

    backbone: BackboneName = "vit_small_patch16_224.dino"
    unit: Literal["image", "visit"] = "image"
    image_pooling: Literal["gated", "mean"] = "gated"


class TemporalConfig(EncoderConfig):
    """The `temporal` section: the branch that encodes a trajectory of visits."""

    backbone: BackboneName = "resnet18.a1_in1k"
    dilations: Annotated[list[PositiveInt], Field(min_length=1)] = [1, 2, 4]
    kernel: PositiveInt = 3
    heads: PositiveInt = 8
    dropout: Fraction = 0.0
    causal: bool = False
    scaled: bool = False
    time_encoding: bool = False
    time_decay: bool = False
    image_pooling: Literal["mean", "gated"] = "mean"
    pooling: Literal["received", "gated", "monotonic"] = "received"

    @property
    def shares_backbone(self) -> bool:
        """Whether the branch has no encoder, and reads the snapshot branch's projected features."""
        return self.backbone == SHARED_BACKBONE


class AlignConfig(BaseConfig):
    """The `align` section: the loss term that aligns the embeddings of the two branches."""

    method: str = "linear"
    weight: NonNegativeFloat = 1.0
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.0
    teacher_gradient: bool = True
    order: NonNegativeFloat = 0.0
    bandwidth: PositiveFloat = 1.0
    shuffled: bool = False
    self_paired: bool = False
    dim: PositiveInt = 512
    options: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _apply_method_defaults(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Set the defaults of `order` and `warmup`, which depend on the other settings."""
        order_weight = DEFAULT_ORDER_WEIGHTS.get(str(settings.get("method")), 0.0)
        needs_warmup = order_weight > 0 or settings.get("order") not in (None, 0)
        return {
            "order": order_weight,
            "warmup": DEFAULT_ALIGN_WARMUP_FRACTION * needs_warmup,
        } | settings


class InitConfig(BaseConfig):
    """The `init` section: the run or weights file that each branch is initialized from."""

    snapshot: ResolvedPath | None = None
    temporal: ResolvedPath | None = None


class PretrainConfig(BaseConfig):
    """The `pretrain` section: the settings of the self-supervised objective."""

    mask: Annotated[float, Field(gt=0, lt=1)] = 0.5
    temperature: PositiveFloat = 0.2
    contrastive_weight: NonNegativeFloat = 0.1
    cross_visit_weight: NonNegativeFloat = 0.0


class TrainConfig(BaseConfig):
    """The `train` section: the run's length, the optimizer, and how steps are executed."""

    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    batch_size: PositiveInt = 16
    labelled_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    micro_batch: PositiveInt | None = None
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: PositiveFloat = 3e-4
    backbone_lr_scale: NonNegativeFloat = 0.1
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    ema: Fraction = 0.0
    freeze: list[Literal["snapshot.backbone", "temporal.backbone", "temporal"]] = []
    warmup: Fraction = 0.1
    weight_decay: NonNegativeFloat = 0.05
    head_weight_decay: NonNegativeFloat | None = None
    prior_bias: bool = False
    clip: NonNegativeFloat = 1.0
    class_weights: Literal["balanced"] | list[PositiveFloat] | None = None
    weight_by: Literal["patient", "image"] = "patient"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    tf32: bool = True
    strategy: StrategyName | None = None
    activation_checkpointing: bool = False
    compile: bool | None = None
    cuda_graphs: bool = True
    pad_batches: bool = False
    deterministic: bool = False
    timeout_minutes: PositiveFloat = 15.0

    @model_validator(mode="after")
    def _check_steps_or_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("set train.steps or train.epochs, not both")
        return self

    def compute_total_steps(self, steps_per_epoch: int) -> int:
        """Return `steps` if set, or else the steps in `epochs` (default `DEFAULT_EPOCHS`)."""
        return self.steps or (self.epochs or DEFAULT_EPOCHS) * steps_per_epoch


class ValidationConfig(BaseConfig):
    """The `validation` section: when to validate, and how to select the best weights."""

    every: PositiveInt | None = None
    stop_after: PositiveInt | None = None
    metric: str | None = None
    population: Population = "all"
    sensitivity: Annotated[float, Field(gt=0, le=1)] | None = None


class CheckpointConfig(BaseConfig):
    """The `checkpoint` section: how often to save a checkpoint, and how many to keep."""

    every: PositiveInt = 1000
    minutes: PositiveFloat = 5.0
    keep: PositiveInt = 2


class LogConfig(BaseConfig):
    """The `log` section: the logging interval, the profiler and the experiment trackers."""

    every: PositiveInt = 10
    profile: PositiveInt | None = None
    trackers: NameList = []


class StudyConfig(BaseConfig):
    """The `study` section: the alignments to compare, and the runs for each."""

    methods: Annotated[list[str], Field(min_length=1)] = ["linear", "paired"]
    seeds: Annotated[int, Field(ge=2, le=100)] = 3
    label_multiples: Annotated[list[PositiveFloat], Field(max_length=20)] = []
    workers: PositiveInt | None = None


class Config(BaseConfig):
    """All settings of a run or a study."""

    out: ResolvedPath = Path("runs/default")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    objective: str | None = None
    task: str | None = None
    plugins: PluginList = []
    callbacks: NameList = []
    data: DataConfig
    augment: AugmentConfig = AugmentConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    temporal: TemporalConfig = TemporalConfig()
    init: InitConfig = InitConfig()
    align: AlignConfig = AlignConfig()
    pretrain: PretrainConfig = PretrainConfig()
    train: TrainConfig = TrainConfig()
    validation: ValidationConfig = ValidationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()
    study: StudyConfig = StudyConfig()

    @model_validator(mode="after")
    def _check_head_divisibility(self) -> Self:
        if self.align.dim % self.temporal.heads:
            raise ValueError("align.dim must be a multiple of temporal.heads")
        return self
