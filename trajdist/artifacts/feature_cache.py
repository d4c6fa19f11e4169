"""A directory of frozen backbones' features, which studies, `train` and `evaluate` share.

Each combination of weights, input size and precision has a subdirectory of immutable segments. A
segment holds the checksums of some images' pixels and their features, so any cohort that contains
those images can use it, and concurrent writers cannot corrupt each other's files.
"""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, override
from uuid import uuid4

import numpy as np
import torch
from numpy.typing import NDArray

from trajdist.cohort.index import IntArray
from trajdist.cohort.reader import Cohort
from trajdist.data.planner import CPU_SCORING_BATCH_SIZE
from trajdist.data.transforms import choose_scoring_batch_size, stack_samples, to_model_input
from trajdist.distributed import collectives
from trajdist.errors import TrajdistError
from trajdist.imaging.depth import Pixels
from trajdist.models.base import Model
from trajdist.models.encoders.backbone import Backbone, encode_images, find_backbones
from trajdist.utils.files import wait_for_lock, write_atomically
from trajdist.utils.logging import get_logger
from trajdist.utils.parallel import map_with_prefetch
from trajdist.utils.progress import ProgressReporter

logger = get_logger(__name__)

CHECKSUMS_FILENAME = "checksums.npy"
FEATURES_FILENAME = "features.npy"
# A segment is written at the first of these limits, which bound the lost work and the memory.
MAX_SEGMENT_SECONDS = 120
MAX_SEGMENT_ROWS = 65_536
PREFETCH_BATCH_COUNT = 4
MAX_RELATIVE_DEVIATION = 0.1  # of a recomputed feature vector, far above bf16's rounding

Features = NDArray[np.float32]


class FeatureCache:
    """The cached features of one frozen backbone.

    Args:
        root_directory: The directory that the caches of all backbones share.
        backbone: The encoder, on the device that computes missing features.
        image_size: The side of its input images, in pixels.
        use_bf16: Whether it runs under bf16 autocast.
    """

    def __init__(
        self, root_directory: Path, backbone: Backbone, image_size: int, use_bf16: bool
    ) -> None:
        self.backbone, self.image_size, self.use_bf16 = backbone, image_size, use_bf16
        self.device = backbone.mean.device
        self.directory = root_directory / self._compute_key()
        self._segments: list[Features] = []
        self._checksums = self._segment_indices = self._offsets = np.zeros(0, np.int64)

    def add_missing_features(self, cohort: Cohort, rows: IntArray) -> None:
        """Compute and store the features of those of `rows` that are not cached.

        All ranks must call it, and share the work. Single processes wait for each other instead of
        repeating the work.

        Raises:
            TrajdistError: If a segment is corrupt, or its features are not the backbone's.
        """
        rank, world_size = collectives.get_rank(), collectives.get_world_size()
        with wait_for_lock(self.directory) if world_size == 1 else nullcontext():
            self._open_segments()
            is_cached = np.isin(cohort.checksums[rows], self._checksums)
            if is_cached.any():
                self._verify_features(cohort, rows[is_cached][:1])
            if is_cached.all():
                return
            logger.info(f"Computing the features of {(~is_cached).sum()} images.")
            self._write_segments(cohort, np.array_split(rows[~is_cached], world_size)[rank])
            collectives.barrier()
            self._open_segments()

    def read_features(self, checksums: IntArray) -> Features:
        """Return the features [n, width] of the cached images that have `checksums` [n]."""
        indices = self._checksums.searchsorted(checksums)
        assert (self._checksums[indices] == checksums).all(), "an image's features are not cached"
        locations = zip(self._segment_indices[indices], self._offsets[indices], strict=True)
        return np.array([self._segments[index][offset] for index, offset in locations])

    def _compute_key(self) -> str:
        """Hash everything but the pixels that determines the features."""
        uses_tf32 = self.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32
        precision = "bf16" if self.use_bf16 else "tf32" if uses_tf32 else "fp32"
        config = self.backbone.config
        settings = [config.backbone, config.options, config.freezes_batch_norm, self.image_size]
        if config.architecture:
            settings.append(config.architecture.config)
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        for _, tensor in sorted(self.backbone.state_dict().items()):
            digest.update(tensor.cpu().numpy().tobytes())
        return f"{self.image_size}px-{precision}-{digest.hexdigest()[:24]}"

    def _open_segments(self) -> None:
        """Map the segments that rank 0 sees. The oldest one that has an image provides it."""
        paths = collectives.run_on_main_and_broadcast(
            lambda: sorted(self.directory.glob("segment-*"))
        )
        self._segments, checksums = [], []
        for path in paths:
            try:
                checksums.append(np.load(path / CHECKSUMS_FILENAME))
                self._segments.append(np.asarray(np.load(path / FEATURES_FILENAME, mmap_mode="r")))
            except (EOFError, OSError, ValueError) as error:
                raise TrajdistError(
                    f"cannot read the cached features in {path} ({error}). If they are corrupt, "
                    "delete that directory. If they are another user's, or on another node's disk, "
                    "choose another data.feature_cache."
                ) from None
        if checksums:
            self._checksums, indices = np.unique(np.concatenate(checksums), return_index=True)
            segment_starts = np.cumsum([0, *map(len, checksums)])
            self._segment_indices = segment_starts.searchsorted(indices, "right") - 1
            self._offsets = indices - segment_starts[self._segment_indices]

    def _verify_features(self, cohort: Cohort, rows: IntArray) -> None:
        """Recompute the features of `rows`, since the key does not cover an encoder's code."""
        ((_, expected),) = self._encode_rows(cohort, rows)
        deviation = np.linalg.norm(self.read_features(cohort.checksums[rows]) - expected)
        if not deviation <= MAX_RELATIVE_DEVIATION * np.linalg.norm(expected):
            raise TrajdistError(
                f"the cached features in {self.directory} differ from the encoder's, whose code "
                "may have changed. Delete that directory."
            )

    def _write_segments(self, cohort: Cohort, rows: IntArray) -> None:
        """Encode `rows`, and write a segment at each limit and at the end."""
        pending_features: list[Features] = []
        written_count, encoded_count, start_time = 0, 0, time.monotonic()
        with ProgressReporter(
            "image", len(rows), is_visible=collectives.is_main_rank()
        ) as progress:
            for batch_rows, features in self._encode_rows(cohort, rows):
                pending_features.append(features)
                encoded_count += len(batch_rows)
                progress.update_progress(encoded_count)
                is_full = encoded_count - written_count >= MAX_SEGMENT_ROWS
                is_overdue = time.monotonic() - start_time > MAX_SEGMENT_SECONDS
                if is_full or is_overdue or encoded_count == len(rows):
                    checksums = cohort.checksums[rows[written_count:encoded_count]]
                    self._write_segment(checksums, np.concatenate(pending_features))
                    pending_features, written_count = [], encoded_count
                    start_time = time.monotonic()

    def _write_segment(self, checksums: IntArray, features: Features) -> None:
        """Write an owner-only segment, whose name sorts after those of older segments."""
        path = self.directory / f"segment-{time.time_ns():020d}-{uuid4().hex[:8]}"
        with write_atomically(path, private=True) as temporary_path:
            temporary_path.mkdir()
            np.save(temporary_path / CHECKSUMS_FILENAME, checksums)
            np.save(temporary_path / FEATURES_FILENAME, features)

    @torch.no_grad()
    def _encode_rows(self, cohort: Cohort, rows: IntArray) -> Iterator[tuple[IntArray, Features]]:
        """Yield each batch of the sorted `rows`, with its features."""

        def read_batch(batch_rows: IntArray) -> torch.Tensor:
            patient_starts = np.flatnonzero(np.diff(cohort.patient_indices[batch_rows])) + 1
            patient_images = map(cohort.read_images, np.split(batch_rows, patient_starts))
            pixels = [image for images in patient_images for image in images]
            return stack_samples(pixels, cohort.sample_shape)

        size = choose_scoring_batch_size(self.device, self.image_size, CPU_SCORING_BATCH_SIZE)
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        self.backbone.eval()
        image_batches = map_with_prefetch(read_batch, batches, PREFETCH_BATCH_COUNT)
        for batch_rows, images in zip(batches, image_batches, strict=True):
            inputs = to_model_input(images.to(self.device), self.image_size)
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.use_bf16):
                features = encode_images(self.backbone, inputs)
            yield batch_rows, features.cpu().numpy().copy()


def open_feature_caches(root_directory: Path, model: Model, use_bf16: bool) -> list[FeatureCache]:
    """Return the cache of each backbone of `model`, in the order of `find_backbones`."""
    return [
        FeatureCache(root_directory, backbone, model.spec.image_size, use_bf16)
        for backbone in find_backbones(model)
    ]


class FeatureCohort(Cohort):
    """A view of a cohort whose samples are cached features instead of images.

    Args:
        cohort: The cohort, with its in-memory splits and labels.
        caches: The cache of each backbone, whose features are concatenated in this order.
        splits: The splits that will be read. Their missing features are computed on all ranks.
    """

    def __init__(
        self, cohort: Cohort, caches: Sequence[FeatureCache], splits: Sequence[str]
    ) -> None:
        patients = np.sort(np.concatenate([cohort.get_split_patients(split) for split in splits]))
        rows = cohort.get_used_rows(patients)
        for cache in caches:
            cache.add_missing_features(cohort, rows[cohort.has_image(rows)])
        vars(self).update(vars(cohort))
        self.is_for_study = cohort.is_for_study
        self.caches = caches
        self.feature_widths = tuple(cache.backbone.width for cache in caches)
        self.sample_dtype = np.float32

    @property
    @override
    def sample_shape(self) -> tuple[int, ...]:
        return (sum(self.feature_widths or ()),)

    @override
    def read_images(self, row_indices: IntArray) -> list[Pixels]:
        """Return the feature vector of each row, in place of its image."""
        checksums = self.checksums[row_indices]
        features: Any = np.hstack([cache.read_features(checksums) for cache in self.caches])
        return list(features)
