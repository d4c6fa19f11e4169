"""The predictor's in-memory inputs, its embeddings, and its standalone module."""

import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import trajdist
from tests.support import STORED_DIRECTORY
from trajdist.errors import TrajdistError
from trajdist.inference.snapshot_module import SnapshotModule
from trajdist.models.branches import SnapshotBranch
from trajdist.models.spec import Calibration

RUN_DIRECTORY = STORED_DIRECTORY / "run"
COLOR_BATCH = np.random.default_rng(0).integers(256, size=(3, 20, 28, 3), dtype=np.uint8)


@pytest.fixture
def predictor():
    predictor = trajdist.load(RUN_DIRECTORY)
    predictor.calibration = Calibration(temperature=2, intercepts=[0, 0.5])
    return predictor


def to_float_batch(predictor, images):
    return torch.from_numpy(predictor.prepare(images)) / 255


@pytest.mark.parametrize(
    "convert_batch",
    [
        pytest.param(lambda batch: batch, id="array"),
        pytest.param(list, id="list"),
        pytest.param(lambda batch: batch / 255, id="float"),
        pytest.param(lambda batch: torch.tensor(batch).movedim(3, 1), id="tensor"),
        pytest.param(lambda batch: (torch.tensor(batch) / 255).requires_grad_(), id="gradient"),
    ],
)
def test_every_method_treats_arrays_and_tensors_like_files(predictor, tmp_path, convert_batch):
    paths = [tmp_path / f"{index}.png" for index in range(len(COLOR_BATCH))]
    for path, pixels in zip(paths, COLOR_BATCH, strict=True):
        Image.fromarray(pixels).save(path)
    images = convert_batch(COLOR_BATCH)
    for method in (predictor.probabilities, predictor.embed_images, predictor.prepare):
        np.testing.assert_array_equal(method(images), method(paths))
    assert list(predictor.heat_maps(images)) == list(predictor.heat_maps(paths))
    assert predictor(images[0]) == predictor(paths[0])


def test_arrays_use_the_models_depth_mapping(predictor, tmp_path):
    pixels = 4 * COLOR_BATCH[0, :, :, 0].astype(np.uint16) + 80
    Image.fromarray(pixels).save(path := tmp_path / "16-bit.png")
    from_file, *from_memory = predictor.prepare([path, pixels, torch.from_numpy(pixels)])
    assert (from_file == from_memory).all() and from_file.max() < 100


def test_bfloat16_tensors_and_arrays_of_paths_are_accepted(predictor, tmp_path):
    Image.new("L", (8, 8), 255).save(path := tmp_path / "white.png")
    expected = predictor.prepare([path])
    for images in (torch.ones(1, 1, 8, 8).bfloat16(), np.array([path]), np.array([str(path)])):
        np.testing.assert_array_equal(predictor.prepare(images), expected)


def test_a_reused_buffer_is_read_before_it_is_overwritten(predictor):
    def iterate_frames():
        buffer = np.empty_like(COLOR_BATCH[0])
        for pixels in COLOR_BATCH:
            buffer[:] = pixels
            yield buffer

    actual = predictor.embed_images(iterate_frames())
    np.testing.assert_array_equal(actual, predictor.embed_images(COLOR_BATCH))


@pytest.mark.parametrize(
    "image",
    [
        "scan.png",
        COLOR_BATCH[0],
        COLOR_BATCH[0, :, :, 0],
        torch.ones(3, 8, 8),
        Image.new("L", (8, 8)),
    ],
    ids=["path", "color", "grayscale", "tensor", "pil"],
)
def test_one_image_in_place_of_a_list_is_rejected(predictor, image):
    for name in ("probabilities", "embed_images", "prepare", "heat_maps"):
        with pytest.raises(TrajdistError, match="give a list of images"):
            list(getattr(predictor, name)(image))


def test_a_batch_or_another_type_in_place_of_one_image_is_rejected(predictor):
    with pytest.raises(TrajdistError, match=r"batch of shape \[3, 20, 28, 3\]"):
        predictor(COLOR_BATCH)
    with pytest.raises(TrajdistError, match="or a tensor, not list"):
        predictor(["scan.png"])


def test_embeddings_are_float32_unit_vectors(predictor):
    embeddings = predictor.embed_images(COLOR_BATCH)
    assert (embeddings.dtype, embeddings.shape) == (np.float32, (3, predictor.spec.dim))
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-6)
    empty = predictor.embed_images([])
    assert (empty.dtype, empty.shape) == (np.float32, (0, predictor.spec.dim))


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("stored_size", [16, 24])
def test_module_agrees_with_the_predictor(predictor, channel_count, stored_size):
    predictor.spec = predictor.spec.model_copy(update={"stored_size": stored_size})
    images = COLOR_BATCH[..., :channel_count]
    with torch.no_grad():
        output = predictor.to_module()(to_float_batch(predictor, images)[:, :channel_count])
    np.testing.assert_allclose(output.embeddings, predictor.embed_images(images), atol=1e-6)
    probabilities = (output.logits / 2 + torch.tensor([0, 0.5])).softmax(dim=1)
    np.testing.assert_allclose(probabilities, predictor.probabilities(images), atol=1e-6)


def test_training_the_module_leaves_the_predictor_unchanged():
    with torch.inference_mode():
        predictor = trajdist.load(RUN_DIRECTORY)
        module = predictor.to_module()
    assert not any(layer.training for layer in module.modules())
    expected = predictor.embed_images(COLOR_BATCH)
    images = to_float_batch(predictor, COLOR_BATCH).requires_grad_()

    module.train()(images).logits.square().sum().backward()
    torch.optim.SGD(module.parameters(), lr=1).step()

    assert all(tensor.grad.any() for tensor in [images, *module.parameters()])
    assert not np.allclose(module(images).embeddings.detach(), expected, atol=1e-3)
    np.testing.assert_array_equal(predictor.embed_images(COLOR_BATCH), expected)


@pytest.mark.parametrize("backbone", [{}, {"backbone": "test_resnet", "options": {}}])
def test_module_survives_deepcopy_and_pickle(predictor, backbone):
    snapshot_config = predictor.spec.snapshot.model_copy(update=backbone)
    branch = SnapshotBranch(predictor.spec.model_copy(update={"snapshot": snapshot_config}))
    module = SnapshotModule(branch, predictor.spec.image_size).eval()
    images = to_float_batch(predictor, COLOR_BATCH)
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(clone(images).logits, module(images).logits)


@pytest.mark.parametrize(
    "images",
    [torch.ones(1, 3, 16, 16).byte(), torch.ones(3, 16, 16), torch.ones(1, 16, 16, 3)],
)
def test_module_rejects_other_dtypes_and_shapes(predictor, images):
    with pytest.raises(TrajdistError, match="images must be floats"):
        predictor.to_module()(images)
