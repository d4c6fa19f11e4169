"""The predictor: a model's snapshot branch, which needs no cohort or download."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, override

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from trajdist.artifacts.run_directory import RunDirectory
from trajdist.artifacts.weights import check_plugins_imported, read_model_info, read_weights
from trajdist.data.transforms import stack_images
from trajdist.distributed.devices import should_use_gpu
from trajdist.errors import TrajdistError
from trajdist.inference.ensemble import average_outputs, check_ensemble_members
from trajdist.inference.image_sources import ImageSource, ImageSources
from trajdist.inference.saliency import average_heat_maps, compute_heat_maps, overlay_heat_map
from trajdist.inference.samples import (
    INFERENCE_BATCH_SIZE,
    SampleInfo,
    encode_samples,
    read_sample_batches,
)
from trajdist.inference.snapshot_module import SnapshotModule
from trajdist.models.branches import SnapshotBranch
from trajdist.models.spec import Calibration
from trajdist.tasks import build_task
from trajdist.tasks.base import Task

UNSUPPORTED_OBJECTIVE_HINTS = {
    "pretraining": "Use it as init.snapshot of a training run.",
    "trajectory": "Use it as init.temporal of a training run.",
    "early_warning": "Give `trajdist predict` a manifest of histories.",
}


class PredictionBatch(NamedTuple):
    """The results of one forward pass on n images, or on one visit."""

    outputs: NDArray[np.float64]  # [n, len(classes)], calibrated
    embeddings: NDArray[np.float32]  # [n, dim], of unit length
    samples: list[SampleInfo]  # the n images, or the images of the visit
    attention: NDArray[np.float32] | None = None  # for a visit, the weight of each of `samples`

    def build_attention_table(self) -> pd.DataFrame:
        """Return the table that `Predictor.compute_attention` describes."""
        rows = [{"image": sample.name, **sample.location} for sample in self.samples]
        return pd.DataFrame(rows).assign(attention=self.attention)


class Predictor:
    """A trained model that predicts from one image, or from the images of one visit.

    An image is a file path, a PIL image, or a NumPy array or tensor of shape [H, W], [H, W, C] or
    [C, H, W] with uint8 values or floats in [0, 1]. Shape [H, W] may also be uint16. A parameter
    named `images` takes an iterable of images, or a 4-D array or tensor as a batch. Images may have
    any size, and are preprocessed as `trajdist pack` does.

    If the model crops or mirrors its images, each image is a dict or a table row. Its key `image`
    has the image, and its other keys are the columns that `spec.preprocessing` names. `images` may
    then be a DataFrame.

    If the model was trained with `snapshot.unit=visit`, a visit takes the place of each image. A
    visit is an image, a volume, a directory of tiles, a feature file or array, or a list of those.
    Any other model gives a row for each slice, tile or feature vector of such an input.

    Args:
        run: A run directory or a weights file.
        weights: "best" or "last". The default is the best weights, if the run has them.
        device: A PyTorch device. The default is the GPU, if there is one.

    Attributes:
        classes: The names of the outputs, in column order.
        label_name: The name of the predicted label, if the model records one.
        positive_class: The class whose probability a binary model returns, and otherwise None.
        spec: The model's description, including `image_size` and the embedding size `dim`.

    Raises:
        TrajdistError: If the weights cannot be read, need a plugin that is not imported, or have
            no snapshot branch.
    """

    def __init__(self, run: Path, weights: str | None = None, device: str | None = None) -> None:
        weights_path = resolve_weights_path(run, weights)
        model_info = read_model_info(weights_path)
        self.spec = model_info.spec
        self.calibration = model_info.calibration or Calibration()
        if hint := UNSUPPORTED_OBJECTIVE_HINTS.get(self.spec.objective):
            raise TrajdistError(f"{weights_path} does not predict from one image. {hint}")
        check_plugins_imported(weights_path, self.spec, ["task", "snapshot.backbone"])
        self.task = build_task(self.spec)
        self.classes = self.task.output_names
        self.label_name = self.spec.predicted_name
        self.positive_class = self.task.target.positive_class
        self.device = torch.device(device) if device else get_default_device()
        with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's RNG
            self.snapshot_branch = SnapshotBranch(self.spec)
        self.snapshot_branch.load_state_dict(read_weights(weights_path, prefix="snapshot."))
        self.snapshot_branch.to(self.device).eval()

    @property
    def members(self) -> list["Predictor"]:
        """The predictor of each member of an ensemble. A single model is its own only member."""
        return [self]

    def __call__(self, image: ImageSource) -> float | dict[str, float]:
        """Predict from one image, or from one visit.

        Returns:
            The probability of the positive class for a binary task, the value for a regression,
            and otherwise a dict of every output by name.
        """
        rows = self.probabilities([image])
        if len(rows) > 1:
            raise TrajdistError(
                f"the input has {len(rows)} slices or tiles, and the model predicts for each. Call "
                "probabilities([input]), or train with snapshot.unit=visit for one prediction."
            )
        outputs: list[float] = rows[0].tolist()
        if self.task.has_scalar_output:
            return outputs[-1]
        return dict(zip(self.classes, outputs, strict=True))

    def probabilities(self, images: ImageSources) -> NDArray[np.float64]:
        """Return the calibrated outputs [n, len(classes)], in the column order of `classes`.

        For a regression, the outputs are the predicted values instead of probabilities.
        """
        batches = [batch.outputs for batch in self.predict_batches(images)]
        return np.concatenate([np.empty((0, len(self.classes))), *batches])

    def embed_images(self, images: ImageSources) -> NDArray[np.float32]:
        """Return the unit-length embeddings [n, spec.dim] from which the model predicts.

        For an ensemble, they are those of the members, concatenated and scaled to unit length.
        """
        width = sum(member.spec.dim for member in self.members)
        batches = [batch.embeddings for batch in self.predict_batches(images)]
        return np.concatenate([np.empty((0, width), np.float32), *batches])

    @torch.inference_mode()
    def predict_batches(self, images: ImageSources) -> Iterator[PredictionBatch]:
        """Yield the rows of `probabilities` and of `embed_images`, one batch at a time."""
        encoders = [(member.snapshot_branch.backbone, member.spec) for member in self.members]
        batches = encode_samples(encoders, images, self.device)
        for samples, member_features in (
            _group_visits(batches) if self.spec.pools_visits else batches
        ):
            member_batches = [
                member._predict_from_features(samples, features)
                for member, features in zip(self.members, member_features, strict=True)
            ]
            yield _combine_members(member_batches, [member.task for member in self.members])

    def compute_attention(self, visit: ImageSource) -> pd.DataFrame:
        """Return the weight with which each image, slice or tile of `visit` is pooled.

        Returns:
            A table with the columns `image` and `attention`, which sums to 1. It also has each
            slice's index in its volume, `slice`, or the `x` and `y` of a feature file's tiles.

        Raises:
            TrajdistError: If the model was not trained with `snapshot.unit=visit`.
        """
        if not self.spec.pools_visits:
            raise TrajdistError("attention requires a model trained with snapshot.unit=visit")
        (batch,) = self.predict_batches([visit])
        return batch.build_attention_table()

    def to_module(self) -> SnapshotModule:
        """Return an independent, trainable copy of the model as an `nn.Module` in eval mode.

        The module is on this predictor's device. It maps floats [n, 1 or 3, size, size] in [0, 1],
        such as `torch.from_numpy(predictor.prepare(images)) / 255`, to a named tuple of
        `embeddings` and uncalibrated `logits`. A model of visits pools the n images into one row.
        """
        with torch.inference_mode(False):  # tensors created in inference mode cannot be trained
            return SnapshotModule(self.snapshot_branch, self.spec.image_size).eval()

    def prepare(self, images: ImageSources) -> NDArray[Any]:
        """Return the input of the ONNX export: uint8 [n, 3, stored_size, stored_size].

        It has a row for each slice of a volume. For a model of features, it is float32 [n, width].
        """
        batches = read_sample_batches(self.spec, images, torch.device("cpu"), INFERENCE_BATCH_SIZE)
        values = [sample.values for batch in batches for sample in batch]
        if width := self.spec.input_feature_width:
            return np.array(values, np.float32).reshape(-1, width)
        return stack_images(values, 3, self.spec.stored_size).numpy()

    def heat_maps(self, images: ImageSources) -> Iterator[Image.Image]:
        """Yield each preprocessed image in RGB, overlaid with its gradient-based heat map.

        For an ensemble, that is the mean of the members' maps.
        """
        if self.spec.pools_visits or self.spec.input_feature_width:
            raise TrajdistError(
                "heat maps require a model that predicts from the pixels of one image. For a "
                "visit, use compute_attention."
            )
        for batch in read_sample_batches(self.spec, images, self.device, INFERENCE_BATCH_SIZE):
            pixels = [sample.values for sample in batch]
            heat_maps = average_heat_maps(
                [
                    compute_heat_maps(member.snapshot_branch, member.spec, member.task, pixels)
                    for member in self.members
                ]
            )
            yield from map(Image.fromarray, map(overlay_heat_map, pixels, heat_maps))

    def _predict_from_features(
        self, samples: list[SampleInfo], features: Tensor
    ) -> PredictionBatch:
        """Predict from the features [n, width] of n images, or of the images of one visit."""
        attention = None
        if (pooling := self.snapshot_branch.pooling) is not None:
            positions = torch.tensor([sample.position for sample in samples], device=self.device)
            features, weights = pooling.pool_visit(features, positions)
            attention = weights.cpu().numpy()
        embeddings, logits = self.snapshot_branch(features)
        outputs = self.task.compute_calibrated_outputs(logits.cpu().numpy(), self.calibration)
        return PredictionBatch(outputs, embeddings.cpu().numpy(), samples, attention)


class EnsemblePredictor(Predictor):
    """A predictor that decodes each input once, and averages its members' calibrated outputs.

    Its `spec` is that of the first member, and its `calibration` has no thresholds. It has no
    `snapshot_branch` of its own.

    Args:
        weights_paths: The members' weights files.
        device: A PyTorch device. The default is the GPU, if there is one.

    Raises:
        TrajdistError: If a member cannot be loaded, or the members cannot be averaged.
    """

    def __init__(self, weights_paths: Sequence[Path], device: str | None = None) -> None:
        check_ensemble_members(weights_paths)
        self._members = [Predictor(path, device=device) for path in weights_paths]
        first = self._members[0]
        self.spec, self.task, self.device = first.spec, first.task, first.device
        self.classes, self.positive_class = first.classes, first.positive_class
        self.label_name = next(filter(None, (member.label_name for member in self._members)), None)
        self.calibration = Calibration()

    @property
    @override
    def members(self) -> list[Predictor]:
        return self._members

    @override
    def to_module(self) -> SnapshotModule:
        raise TrajdistError("an ensemble is not one module. Call to_module() on each of `members`.")


def load_predictor(weights_paths: Sequence[Path], device: str | None = None) -> Predictor:
    """Return the predictor of one weights file, or of the ensemble of several."""
    if len(weights_paths) == 1:
        return Predictor(weights_paths[0], device=device)
    return EnsemblePredictor(weights_paths, device)


def _group_visits(
    batches: Iterator[tuple[list[SampleInfo], list[Tensor]]],
) -> Iterator[tuple[list[SampleInfo], list[Tensor]]]:
    """Regroup the batches of `encode_samples` into one for each visit.

    A visit's features are kept until it is complete, but its pixels are not.
    """
    rows = (row for samples, features in batches for row in zip(samples, *features, strict=True))
    for _, visit_rows in groupby(rows, lambda row: row[0].source_index):
        samples, *member_vectors = zip(*visit_rows, strict=True)
        yield list(samples), list(map(torch.stack, member_vectors))


def _combine_members(batches: list[PredictionBatch], tasks: list[Task]) -> PredictionBatch:
    """Average the members' outputs and attention, and concatenate their embeddings."""
    if len(batches) == 1:
        return batches[0]
    embeddings = np.hstack([batch.embeddings for batch in batches]) / len(batches) ** 0.5
    attentions = [batch.attention for batch in batches if batch.attention is not None]
    return PredictionBatch(
        average_outputs([batch.outputs for batch in batches], tasks),
        embeddings.astype(np.float32),
        batches[0].samples,
        np.mean(attentions, axis=0) if attentions else None,
    )


def resolve_weights_path(run_path: Path, weights_name: str | None) -> Path:
    """Return `run_path` if it is a file, and otherwise that run's weights `weights_name`."""
    if run_path.is_file():
        return run_path
    return RunDirectory(run_path).resolve_weights_path(weights_name)


def resolve_member_paths(run_paths: Path | Sequence[Path], weights_name: str | None) -> list[Path]:
    """Return the weights file of one run, or of each run of an ensemble."""
    paths = [run_paths] if isinstance(run_paths, Path) else run_paths
    return [resolve_weights_path(path, weights_name) for path in paths]


def get_default_device() -> torch.device:
    """Return the GPU if one may be used, and otherwise the CPU."""
    return torch.device("cuda" if should_use_gpu() else "cpu")
