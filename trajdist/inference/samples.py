"""Read inputs as the samples that a backbone encodes: images, slices, tiles or feature vectors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched, chain
from operator import call
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from trajdist.data.transforms import choose_scoring_batch_size, stack_images, to_model_input
from trajdist.distributed.tf32 import preserve_tf32_flags, set_tf32
from trajdist.errors import TrajdistError
from trajdist.imaging.features import FeatureBag, convert_features, read_features
from trajdist.imaging.images import ImageError, array_to_image, translate_image_errors
from trajdist.imaging.raster import convert_image
from trajdist.imaging.sources import LoadedImage, load_source, load_volume
from trajdist.inference.image_sources import (
    ImageSources,
    ModelInput,
    iterate_sources,
    resolve_source,
    resolve_visit,
    warn_if_rows_are_not_pooled,
)
from trajdist.models.encoders.backbone import encode_images
from trajdist.models.spec import ModelSpec
from trajdist.utils.parallel import count_usable_cores, map_with_prefetch

INFERENCE_BATCH_SIZE = 16
FEATURE_BATCH_SIZE = 1024
IN_MEMORY_NAME = "in memory"


class SampleInfo(NamedTuple):
    """The origin of a sample.

    Attributes:
        source_index: The index in `images` of the image or visit that the sample belongs to.
        name: The input's name, followed by `#N` for its slice or feature vector N.
        position: (i + 0.5) / n for slice i of the n that are read, and otherwise 0.
        location: The `slice` index in the whole volume, or a tile's `x` and `y`, if known.
    """

    source_index: int
    name: str
    position: float
    location: dict[str, int]


class Sample(NamedTuple):
    """uint8 pixels [1 or 3, stored_size, stored_size] or float32 features, and their origin."""

    values: NDArray[Any]
    info: SampleInfo


def read_sample_batches(
    spec: ModelSpec, images: ImageSources, device: torch.device, batch_size: int
) -> Iterator[Sequence[Sample]]:
    """Preprocess `images` as `spec` requires, and yield up to `batch_size` samples at a time.

    If `spec.pools_visits`, each element of `images` is a visit. 2D images are decoded in a thread
    pool, and larger inputs one at a time. They are prefetched only for a GPU. On a CPU, decoding
    would compete with the model's threads, which then wait for each other.
    """
    rule = spec.preprocessing
    if spec.pools_visits:
        warn_if_rows_are_not_pooled(images, rule)
    resolve = resolve_visit if spec.pools_visits else resolve_source
    readers = (
        _create_reader(spec, source_index, model_input)
        for source_index, source in enumerate(iterate_sources(images))
        for model_input in resolve(source, rule)
    )
    reader_count = 1 if rule.volume or rule.features else batch_size
    with ThreadPoolExecutor(min(count_usable_cores(), reader_count)) as pool:

        def run_readers(reader_batch: Iterable[Callable[[], list[Sample]]]) -> list[Sample]:
            return list(chain.from_iterable(pool.map(call, reader_batch)))

        reader_batches = batched(readers, reader_count)
        sample_lists: Iterator[list[Sample]] = map(run_readers, reader_batches)
        if device.type != "cpu":
            sample_lists = map_with_prefetch(run_readers, reader_batches, prefetch_count=2)
        yield from batched(chain.from_iterable(sample_lists), batch_size)


def encode_samples(
    encoders: Sequence[tuple[nn.Module, ModelSpec]], images: ImageSources, device: torch.device
) -> Iterator[tuple[list[SampleInfo], list[Tensor]]]:
    """Read `images` once, in batches, and encode them with each backbone.

    Args:
        encoders: The backbone and the description of each model. They must share the preprocessing.
        images: The inputs.
        device: The device of the backbones.

    Yields:
        Each batch's origins, and its features [samples, width] from each backbone.
    """
    spec, batch_size = encoders[0][1], FEATURE_BATCH_SIZE
    if not spec.input_feature_width:
        max_size = max(encoder_spec.image_size for _, encoder_spec in encoders)
        batch_size = choose_scoring_batch_size(device, max_size, INFERENCE_BATCH_SIZE)
    for batch in read_sample_batches(spec, images, device, batch_size):
        values, infos = map(list, zip(*batch, strict=True))
        if spec.input_feature_width:
            yield infos, [torch.from_numpy(np.stack(values)).to(device)] * len(encoders)
            continue
        pixels = stack_images(values, max(map(len, values)), spec.stored_size).to(device)
        with preserve_tf32_flags():
            set_tf32(False)  # so that the results match those of `evaluate`
            # Without a copy, a view of the class token would keep all tokens allocated.
            features = [
                encode_images(backbone, to_model_input(pixels, encoder_spec.image_size)).clone()
                for backbone, encoder_spec in encoders
            ]
        yield infos, features


def _create_reader(
    spec: ModelSpec, source_index: int, model_input: ModelInput
) -> Callable[[], list[Sample]]:
    """Return a function that returns the samples of `model_input`.

    An image in memory is converted immediately, because the caller's iterator may close it, seek to
    another frame or overwrite its buffer when it advances.
    """
    reader = partial(_read_samples, spec, source_index, model_input)
    return reader if isinstance(model_input.source, Path | list) else reader().copy


def _read_samples(spec: ModelSpec, source_index: int, model_input: ModelInput) -> list[Sample]:
    """Apply the model's preprocessing to one input."""
    rule, size = spec.preprocessing, spec.stored_size
    name, source, region = model_input.name, model_input.source, model_input.region
    if spec.input_feature_width:
        features, coordinates = _read_feature_bag(model_input, spec.input_feature_width)
        points = [()] * len(features) if coordinates is None else coordinates.tolist()
        locations = [dict(zip("xy", point, strict=False)) for point in points]
        return [
            Sample(vector, SampleInfo(source_index, f"{name}#{index}", 0.0, location))
            for index, (vector, location) in enumerate(zip(features, locations, strict=True))
        ]
    if not isinstance(source, Path | list):
        (pixels,) = _load_in_memory_image(source, spec).render_region(region, size)
    elif not rule.volume:
        (pixels,) = load_source(source, rule, spec.depth_mapping).render_region(region, size)
    else:
        volume = load_volume(source, rule.volume, rule)
        slice_indices, crop = volume.select_slices(region)
        samples = []
        for index, slice_index in enumerate(slice_indices):
            position = (index + 0.5) / len(slice_indices)
            info = SampleInfo(source_index, f"{name}#{index}", position, {"slice": slice_index})
            samples.append(Sample(volume.render_slice(slice_index, crop, size), info))
        return samples
    return [Sample(pixels, SampleInfo(source_index, name, 0.0, {}))]


def _read_feature_bag(model_input: ModelInput, expected_width: int) -> FeatureBag:
    """Read a feature file or array, and check that it has the model's width."""
    source, name = model_input.source, model_input.name or IN_MEMORY_NAME
    if isinstance(source, Path):
        bag = read_features(source)
    elif isinstance(source, np.ndarray):
        with translate_image_errors(name):
            bag = FeatureBag(convert_features(source), None)
    else:
        raise TrajdistError("the model reads features, as a file or an array [tiles, width]")
    if (width := bag.features.shape[1]) != expected_width:
        detail = (
            f"{width} instead of {expected_width}. Use the training cohort's feature extractor."
        )
        raise ImageError(name, "has features of another width than the model's", detail)
    return bag


def _load_in_memory_image(image: Image.Image | NDArray[Any], spec: ModelSpec) -> LoadedImage:
    """Convert `image` to 8 bits. With a window, an array may hold signed modality units."""
    window = spec.preprocessing.window
    if isinstance(image, np.ndarray):
        is_signed = window and image.ndim == 2 and image.dtype.kind == "i"
        image = Image.fromarray(image.astype(np.int32)) if is_signed else array_to_image(image)
    with translate_image_errors(IN_MEMORY_NAME):
        converted = convert_image(image, spec.depth_mapping, in_place=False, window=window)
    return LoadedImage(IN_MEMORY_NAME, converted, spec.preprocessing)
