"""Conversion of NumPy images, with PIL images and PNG files as the reference."""

import re
from typing import get_args

import numpy as np
import pytest
from PIL import Image

from trajdist.errors import TrajdistError
from trajdist.imaging.depth import DepthMapping
from trajdist.imaging.images import array_to_pixels, read_image, to_pixels

IMAGE_SIZE = 16


def sample_values(shape, max_value=255, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, max_value, shape, dtype, endpoint=True)


@pytest.fixture
def assert_matches_png(tmp_path):
    def compare_pixels(array, reference_values, depth_mapping="value_range"):
        image = Image.fromarray(reference_values)
        image.save(path := tmp_path / "image.png")
        original_array = array.copy()
        actual = array_to_pixels(array, IMAGE_SIZE, depth_mapping)
        for expected in (
            read_image(path, IMAGE_SIZE, depth_mapping),
            to_pixels(image, IMAGE_SIZE, depth_mapping),
        ):
            np.testing.assert_array_equal(actual, expected, strict=True)
        np.testing.assert_array_equal(array, original_array)

    return compare_pixels


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("channel_count", "channel_axis"),
    [(1, None), (1, -1), (1, 0), (3, -1), (3, 0), (4, -1), (4, 0)],
)
def test_every_layout_matches_the_png_file(assert_matches_png, dtype, channel_count, channel_axis):
    values = sample_values((20, 30, channel_count))
    array = values[..., 0] if channel_axis is None else np.moveaxis(values, -1, channel_axis)
    if dtype is not np.uint8:
        array = (array / 255).astype(dtype)
    assert_matches_png(array, values.squeeze())


@pytest.mark.parametrize("depth_mapping", get_args(DepthMapping))
@pytest.mark.parametrize("dtype", ["<u2", ">u2"])
@pytest.mark.parametrize("max_value", [200, 1100, 65535])
def test_uint16_matches_the_png_file(assert_matches_png, depth_mapping, dtype, max_value):
    values = sample_values((20, 30), max_value, np.uint16)
    assert_matches_png(values.astype(dtype), values, depth_mapping)


@pytest.mark.parametrize("shape", [(3, 20, 3), (1, 20, 4), (4, 20, 1), (1, 1, 1)])
def test_ambiguous_shape_is_channels_last(assert_matches_png, shape):
    values = sample_values(shape)
    assert_matches_png(values, values[..., 0] if shape[-1] == 1 else values)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_read_only_strided_view_is_accepted(assert_matches_png, dtype):
    view = sample_values((40, 30), dtype=dtype)[::-2].T
    view.flags.writeable = False
    assert_matches_png(view, view.copy())


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.0, 0),
        (0.4 / 255, 0),
        (0.6 / 255, 1),
        (0.2, 51),
        (1.0, 255),
        (np.float16(0.998046875), 255),
    ],
)
def test_floating_point_values_are_scaled_and_rounded(value, expected):
    assert array_to_pixels(np.full((2, 2), value), 2).tolist() == [[[expected] * 2] * 2]


@pytest.mark.parametrize(
    ("array", "expected_message"),
    [
        (np.zeros((8, 8), np.int64), "has dtype int64"),
        (np.zeros((8, 8), np.int16), "has dtype int16"),
        (np.zeros((8, 8), np.uint32), "has dtype uint32"),
        (np.zeros((8, 8), bool), "has dtype bool"),
        (np.zeros((8, 8), np.complex64), "has dtype complex64"),
        (np.zeros((8, 8), object), "has dtype object"),
        (np.zeros((8, 8, 3), np.uint16), "has dtype uint16 and shape [8, 8, 3]"),
        (np.zeros((1, 8, 8), np.uint16), "has dtype uint16 and shape [1, 8, 8]"),
        (np.zeros((), np.uint8), "has shape []"),
        (np.zeros(8, np.uint8), "has shape [8]"),
        (np.zeros((8, 8, 2), np.uint8), "has shape [8, 8, 2]"),
        (np.zeros((1, 3, 8, 8), np.uint8), "has shape [1, 3, 8, 8]"),
        (np.zeros((0, 8), np.uint8), "has shape [0, 8]"),
        (np.zeros((8, 0, 3)), "has shape [8, 0, 3]"),
        (np.array([[0.0, 255.0]]), "has values in the range [0.0, 255.0]"),
        (np.array([[-0.5, 1.0]]), "has values in the range [-0.5, 1.0]"),
        (np.array([[0, 1.0000001]], np.float32), "has values in the range [0.0, 1.0000001]"),
        (np.array([[0, np.inf]]), "has values in the range [0.0, inf]"),
        (np.array([[0.5, np.nan]]), "contains NaN"),
    ],
)
def test_error_names_the_problem_and_the_accepted_arrays(array, expected_message):
    with pytest.raises(TrajdistError, match=re.escape(f"{expected_message}. Pass uint8")):
        array_to_pixels(array, IMAGE_SIZE)
