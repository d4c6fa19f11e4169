"""Initialization of a model from pretrained weights, the seed, or the runs that `init` names."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from trajdist.artifacts.overlap import OverlapFinder
from trajdist.artifacts.provenance import (
    Exposure,
    ImageProvenance,
    describe_exposure,
    inherit_exposures,
    read_image_provenance,
)
from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import (
    ModelInfo,
    check_plugins_imported,
    get_model_depth_usage,
    read_model_info,
    read_weights,
)
from trajdist.cohort.compatibility import find_depth_conflicts, select_depth_usage
from trajdist.cohort.index import IntArray
from trajdist.cohort.reader import Cohort
from trajdist.cohort.target import is_label_name_compatible
from trajdist.config.schema import Config
from trajdist.data.mixture import TrainingData
from trajdist.distributed import collectives
from trajdist.errors import TrajdistError, raise_if_errors
from trajdist.imaging.preprocessing import find_preprocessing_conflicts
from trajdist.models.base import Model
from trajdist.models.spec import ModelSpec
from trajdist.registry import OBJECTIVES
from trajdist.tasks import build_task
from trajdist.training.encoder_settings import (
    check_encoder_settings,
    describe_built_encoders,
    inherit_encoder_source,
)
from trajdist.training.model_spec import build_model_spec, fit_label_statistics
from trajdist.training.prior_bias import initialize_prior_biases
from trajdist.utils.logging import get_logger

logger = get_logger(__name__)

OVERRIDABLE_ENCODER_KEYS = {
    *("pretrained", "weights", "batch_norm", "drop_path", "dropout"),
    *("frozen_blocks", "lora_rank", "lora_alpha", "lora_layers"),
}
# The snapshot branch's other weights do not depend on these keys.
VISIT_POOLING_KEYS = {"unit", "image_pooling"}


class InitSource(NamedTuple):
    """The weights file that `init` names for one branch.

    Attributes:
        branch: "snapshot" or "temporal".
        weights_path: The weights file.
        model_info: The metadata in that file.
    """

    branch: str
    weights_path: Path
    model_info: ModelInfo

    def load_image_provenance(self) -> ImageProvenance:
        """Read the checksums of the images that influenced these weights.

        Validation images count only if the weights were selected by their validation score.
        """
        run_directory = RunDirectory(self.weights_path.parent)
        provenance = read_image_provenance(run_directory.image_provenance_path)
        if self.model_info.score:
            return provenance
        return provenance._replace(validation_checksums=provenance.validation_checksums[:0])


def build_initial_model(
    config: Config, training_data: TrainingData, should_download: bool = True
) -> Model:
    """Build the model that a new run starts from, on the CPU. All ranks must call it.

    Args:
        config: The run's config.
        training_data: The run's objective and cohorts.
        should_download: Whether to load the pretrained weights that `config` requests.

    Raises:
        TrajdistError: If `init` is incompatible with this run, if `init` or `data.extra` overlaps
            the held-out splits, or if `train.freeze` is invalid.
    """
    cohorts = training_data.cohorts
    check_encoder_settings(config)
    spec = build_model_spec(config, training_data)
    init_sources = resolve_init_sources(config)
    for source in init_sources:
        source_spec = source.model_info.spec
        check_plugins_imported(source.weights_path, source_spec, ["objective", "task"])
        spec = _inherit_input_scales(spec, source_spec, cohorts[0])
        spec = inherit_encoder_source(spec, source_spec, source.branch)
        errors = _find_incompatibilities(source, spec) or _find_data_leakage(source, cohorts[0])
        raise_if_errors(f"cannot use init.{source.branch}={source.weights_path}", errors)
        spec = _inherit_branch_spec(spec, source)
        spec = _inherit_label_statistics(spec, source_spec, cohorts[0])
    if config.temporal.shares_backbone and config.init.temporal not in (None, config.init.snapshot):
        raise TrajdistError(
            "with temporal.backbone=shared, init.snapshot must equal init.temporal, whose branch "
            "was trained on that backbone's features"
        )
    if (init_sources or len(cohorts) > 1) and not cohorts[0].is_for_study:
        collectives.run_on_main_and_broadcast(lambda: _reject_overlap(config, cohorts))
    model = build_seeded_model(spec, config.seed, should_download)
    if config.train.prior_bias and training_data.requirements.needs_labels:
        initialize_prior_biases(model, training_data, config.train)
    for source in init_sources:
        _load_branch_weights(model, spec, source)
    raise_if_errors("cannot use train.freeze", _find_freeze_errors(config, model, init_sources))
    model.prepare_fine_tuning()
    return model


def build_seeded_model(spec: ModelSpec, seed: int, download_weights: bool) -> Model:
    """Seed PyTorch's global generators with `seed`, and build the model on the CPU.

    The initial weights are therefore the same for any training device.
    """
    model_class: type[Model] = OBJECTIVES[spec.objective].model_class
    torch.default_generator.manual_seed(seed)
    model = model_class(spec, download_weights)
    model.spec = describe_built_encoders(model)
    return model


def collect_inherited_checksums(config: Config, validation_checksums: IntArray) -> list[IntArray]:
    """Return, for each `init` source, the checksums of the images that influenced its weights.

    A source's validation images are omitted if they are in this run's `validation_checksums`.
    """
    checksums = []
    for source in resolve_init_sources(config):
        provenance = source.load_image_provenance()
        selection_checksums = np.setdiff1d(provenance.validation_checksums, validation_checksums)
        checksums.append(np.union1d(provenance.training_checksums, selection_checksums))
    return checksums


def collect_external_exposures(config: Config, cohorts: Sequence[Cohort]) -> list[Exposure]:
    """Return the data that influences a run's weights through `data.extra` and `init`."""
    exposures = [describe_exposure(extra_cohort, "trained") for extra_cohort in cohorts[1:]]
    model_infos = {
        source.weights_path: source.model_info for source in resolve_init_sources(config)
    }
    for weights_path, model_info in model_infos.items():
        exposures += inherit_exposures(weights_path, model_info, config.data.cohort_paths)
    return exposures


def _reject_overlap(config: Config, cohorts: Sequence[Cohort]) -> None:
    """Raise if `data.extra` or `init` includes a held-out patient, or a copy of their images.

    Data that trained the weights must not overlap val or test, and data that only selected them
    must not overlap test. It logs a warning if the patient identifiers cannot be read.
    """
    exposures = collect_external_exposures(config, cohorts)
    overlaps = [
        OverlapFinder(cohorts[0], splits, config.data.cohort_paths).find_overlap(
            exposure for exposure in exposures if exposure.role == role
        )
        for role, splits in {"trained": ["val", "test"], "selected": ["test"]}.items()
    ]
    raise_if_errors(
        f"data.extra or init includes data that {cohorts[0].location} holds out, which would "
        "inflate the scores",
        [error for overlap in overlaps for error in overlap.errors],
    )
    if not all(overlap.are_patients_checked for overlap in overlaps):
        logger.warning(
            "patient overlap with data.extra or init was not checked, because a cohort or its "
            "identifiers.parquet is not readable."
        )


def resolve_init_sources(config: Config) -> list[InitSource]:
    """Return the weights file that `init` names for each branch, or a named run's default file."""
    weights_paths = {
        branch: path if path.is_file() else RunDirectory(path).resolve_weights_path(None)
        for branch, path in config.init
        if path
    }
    return [
        InitSource(branch, path, read_model_info(path)) for branch, path in weights_paths.items()
    ]


def _load_branch_weights(model: Model, spec: ModelSpec, init_source: InitSource) -> None:
    """Load one branch and its input layer. The head is loaded only if it has the same target."""
    branch, weights_path, source_info = init_source
    weights = read_weights(weights_path, f"{branch}.")
    if not _has_same_head(source_info.spec, spec):
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("head.")}
    model.get_submodule(branch).load_state_dict(weights, strict=False)
    if source_info.spec.histories and source_info.spec.histories.inputs:
        model.get_submodule("inputs").load_state_dict(read_weights(weights_path, "inputs."))


def _inherit_input_scales(spec: ModelSpec, source_spec: ModelSpec, cohort: Cohort) -> ModelSpec:
    """Return `spec` with the input scales of `source_spec`, if `cohort` has matching columns.

    The two training splits can differ in which categories are rare, and therefore redacted.
    """
    if not (spec.histories and source_spec.histories):
        return spec
    scales = source_spec.histories.inputs
    if not cohort.inputs.has_matching_names([scale.name for scale in scales]):
        return spec
    histories = spec.histories.model_copy(update={"inputs": scales})
    return spec.model_copy(update={"histories": histories})


def _inherit_branch_spec(spec: ModelSpec, init_source: InitSource) -> ModelSpec:
    """Return `spec` with the settings that the source's branch was trained with.

    These are the BatchNorm mode, the input scales and, for a temporal branch with the same
    `times_are_days`, `median_gap`. The depth mapping is selected from both specs. `pretrained` and
    `weights` are cleared, since the source's weights would replace theirs.
    """
    source_spec, branch = init_source.model_info.spec, init_source.branch
    batch_norm = "frozen" if getattr(source_spec, branch).freezes_batch_norm else "group"
    encoder = getattr(spec, branch).model_copy(
        update={"pretrained": False, "weights": None, "batch_norm": batch_norm}
    )
    has_same_time_unit = branch == "temporal" and source_spec.times_are_days == spec.times_are_days
    median_gap = source_spec.median_gap if has_same_time_unit else spec.median_gap
    histories = spec.histories
    if histories and source_spec.histories:
        histories = histories.model_copy(update={"inputs": source_spec.histories.inputs})
    update = {branch: encoder, "median_gap": median_gap, "histories": histories}
    depth_usage = select_depth_usage(map(get_model_depth_usage, (spec, source_spec)))
    return spec.model_copy(update=update | depth_usage._asdict())


def _inherit_label_statistics(spec: ModelSpec, source_spec: ModelSpec, cohort: Cohort) -> ModelSpec:
    """Return `spec` with the source's label statistics, if they match the train split's.

    They may match the exact or the generalized statistics. The source's head then stays valid.
    """
    if source_spec.task != spec.task or source_spec.fitted == spec.fitted:
        return spec
    task_class = type(build_task(spec))
    statistics = [
        fit_label_statistics(cohort, task_class, is_for_sharing, spec.pools_visits)
        for is_for_sharing in (True, False)
    ]
    if source_spec.fitted not in statistics:
        return spec
    return spec.model_copy(update={"fitted": source_spec.fitted, "logits": source_spec.logits})


def _find_incompatibilities(init_source: InitSource, spec: ModelSpec) -> list[str]:
    """Return the reasons why the model of `spec` cannot load the branch of `init_source`."""
    source_spec, branch = init_source.model_info.spec, init_source.branch
    objective_names = {"that run": source_spec.objective, "this run": spec.objective}
    for run_name, objective_name in objective_names.items():
        if branch not in OBJECTIVES[objective_name].model_class.branch_names:
            return [f"{run_name}'s objective, {objective_name}, has no {branch} branch"]
    rules = spec.preprocessing, source_spec.preprocessing
    if conflicts := list(find_preprocessing_conflicts(*rules, "that run")):
        return conflicts
    if source_spec.input_feature_width != spec.input_feature_width:
        return [
            f"that run was trained on feature vectors with {source_spec.input_feature_width} "
            f"values, but this cohort's have {spec.input_feature_width}"
        ]
    # Checksums depend on the stored size, so the check for data leakage needs equal sizes.
    if source_spec.stored_size != spec.stored_size:
        return [f"pack this cohort with --size {source_spec.stored_size}, as that run's was"]
    depth_usages = get_model_depth_usage(spec), get_model_depth_usage(source_spec)
    if conflicts := list(find_depth_conflicts(*depth_usages, "that run")):
        return conflicts
    source_inputs, inputs = _list_input_names(source_spec), _list_input_names(spec)
    if source_inputs != inputs and (source_spec.is_early_warning or "images" not in inputs):
        return [
            f"that run was trained with inputs {source_inputs}, but this run has {inputs}. Pack "
            "the cohort with the same --measure and --static columns."
        ]
    ignored_keys = OVERRIDABLE_ENCODER_KEYS
    if branch == "snapshot":
        ignored_keys = ignored_keys | VISIT_POOLING_KEYS
    if spec.is_early_warning:
        ignored_keys = ignored_keys | {"causal", "pooling"}
    value_pairs = {
        f"{branch}.{key}": (value, getattr(getattr(spec, branch), key))
        for key, value in getattr(source_spec, branch)
        if key not in ignored_keys
    }
    value_pairs["data.image_size"] = (source_spec.image_size, spec.image_size)
    if not any(OBJECTIVES[name].uses_linear_probe for name in objective_names.values()):
        value_pairs["align.dim"] = (source_spec.dim, spec.dim)
    return [
        f"set {key} to {expected}, as in that run"
        for key, (expected, actual) in value_pairs.items()
        if expected != actual
    ]


def _list_input_names(spec: ModelSpec) -> list[str]:
    """Return "images" if the model reads images, followed by the names of its measurements."""
    if not spec.histories:
        return ["images"]
    return ["images"] * spec.histories.has_images + [scale.name for scale in spec.histories.inputs]


def _find_data_leakage(init_source: InitSource, cohort: Cohort) -> Iterator[str]:
    """Yield an error if held-out images of `cohort` trained or selected the source's weights."""
    provenance = init_source.load_image_provenance()
    held_out_checksums = cohort.get_split_checksums("val", "test")
    if count := np.isin(held_out_checksums, provenance.training_checksums).sum():
        yield (
            f"that run was trained on {count} images that this run holds out. Use its split "
            "and fold."
        )
    if count := np.isin(cohort.get_split_checksums("test"), provenance.validation_checksums).sum():
        yield (
            f"those weights were selected on {count} of this run's test images. Use that run's "
            "model.safetensors."
        )


def _has_same_head(source_spec: ModelSpec, spec: ModelSpec) -> bool:
    """Return whether the heads of both models predict the same target in the same encoding."""
    return (
        build_task(source_spec).target.is_compatible_with(build_task(spec).target)
        and is_label_name_compatible(source_spec.predicted_name, spec.predicted_name)
        and source_spec.fitted == spec.fitted
        and source_spec.logits == spec.logits
    )


def _find_freeze_errors(
    config: Config, model: Model, init_sources: list[InitSource]
) -> Iterator[str]:
    """Yield an error for each entry of `train.freeze` that is unknown or cannot be frozen.

    "temporal" needs a model with a snapshot branch, and an `init.temporal` with the same head.
    """
    modules = dict(model.named_modules())
    has_trained_teacher = any(
        source.branch == "temporal" and _has_same_head(source.model_info.spec, model.spec)
        for source in init_sources
    )
    for module_name in config.train.freeze:
        if module_name not in modules:
            yield f"the model of this run has no {module_name}"
        elif module_name == "temporal" and not (
            has_trained_teacher and "snapshot" in model.branch_names
        ):
            yield (
                "temporal can be frozen only as the teacher of a joint run, from an init.temporal "
                "with the same task and --label-name"
            )
