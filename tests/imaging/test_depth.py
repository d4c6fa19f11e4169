"""The depth mappings, and the metadata of PNG and TIFF files that affects pixels."""

import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from tests.dicom import write_dicom
from trajdist.errors import TrajdistError
from trajdist.imaging.depth import VERSION_1_DEPTH_MAPPING, estimate_value_range
from trajdist.imaging.images import check_image, decode_image, read_image, to_pixels

RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)
GREY = np.rint(255 * RAMP).astype(np.uint8)
PNG_HEADER_BYTES = 33


def build_ramp(maximum, dtype=np.uint16):
    return np.rint(maximum * RAMP).astype(dtype)


def write_png(path, values, **chunks):
    data = bytes(imagecodecs.png_encode(values))
    inserted_chunks = b""
    for chunk_type, content in chunks.items():
        body = chunk_type.encode() + content
        inserted_chunks += (
            struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))
        )
    path.write_bytes(data[:PNG_HEADER_BYTES] + inserted_chunks + data[PNG_HEADER_BYTES:])
    return path


def write_tiff(path, pages):
    """Write `pages`, which are pairs of an array and its NewSubfileType."""
    images = [Image.fromarray(values) for values, _ in pages]
    for image, (_, subfile_type) in zip(images, pages, strict=True):
        image.encoderinfo = {"tiffinfo": {254: subfile_type}}
    images[0].save(path, "TIFF", save_all=True, append_images=images[1:])
    return path


def assert_pixels_match(pixels, expected):
    assert pixels.shape == (1, 32, 32)
    assert np.abs(pixels.astype(int) - expected).max() <= 1


@pytest.mark.parametrize("write_file", [write_png, write_dicom])
@pytest.mark.parametrize(
    ("maximum", "version_1_maximum"), [(270, 67), (1000, 249), (1100, 68), (4200, 65), (17000, 66)]
)
def test_only_the_version_1_mapping_infers_a_bit_depth(
    tmp_path, write_file, maximum, version_1_maximum
):
    path = write_file(tmp_path / "image", build_ramp(maximum))
    assert_pixels_match(read_image(path, 32), GREY)
    assert read_image(path, 32, VERSION_1_DEPTH_MAPPING).max() == version_1_maximum


def test_white_level_is_continuous_in_exposure():
    white_levels = [
        estimate_value_range(np.arange(maximum)).white_level for maximum in range(1, 1200)
    ]
    assert set(np.diff(white_levels)) == {0, 1}


@pytest.mark.parametrize("sign", [1, -1])
def test_range_is_continuous_in_an_outlier(sign):
    ranges = [
        estimate_value_range(np.union1d(np.arange(300), [sign * outlier])) for outlier in range(900)
    ]
    assert np.abs(np.diff(ranges, axis=0)).max() <= 2
    assert np.abs(np.subtract(ranges[-1], (0, 299))).max() == 0


@pytest.mark.parametrize("value", [-1, -32768])
def test_one_negative_pixel_does_not_change_the_brightness(tmp_path, value):
    values = build_ramp(270, np.int16)
    expected = read_image(write_dicom(tmp_path / "plain", values), 32)
    values[0, 0] = value
    assert_pixels_match(read_image(write_dicom(tmp_path / "negative", values), 32), expected)


def test_large_area_of_burnt_in_text_does_not_darken_the_image(tmp_path):
    values, expected = build_ramp(1100), GREY.copy()
    values[8:16], expected[8:16] = 4095, 255
    assert_pixels_match(read_image(write_png(tmp_path / "image", values), 32), expected)


@pytest.mark.parametrize(
    ("write_file", "values", "options", "expected"),
    [
        (write_png, GREY // 2, {}, False),
        (write_png, build_ramp(100), {}, False),
        (write_png, build_ramp(1100), {}, True),
        (write_png, np.dstack([build_ramp(1100)] * 3), {}, True),
        (write_dicom, GREY // 2, {}, False),
        (write_dicom, build_ramp(1100), {"BitsStored": 12}, False),
        (write_dicom, build_ramp(1100), {"WindowCenter": 500, "WindowWidth": 900}, False),
        (write_dicom, build_ramp(1100), {}, True),
    ],
)
def test_decoder_reports_dependence_on_the_mapping(tmp_path, write_file, values, options, expected):
    path = write_file(tmp_path / "image", values, **options)
    default_result = decode_image(path, 32)
    version_1_result = decode_image(path, 32, VERSION_1_DEPTH_MAPPING)
    assert default_result.depends_on_mapping == version_1_result.depends_on_mapping == expected
    assert np.array_equal(default_result.pixels, version_1_result.pixels) != expected


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("shift", [4, 0])
def test_png_significant_bits_determine_the_range(tmp_path, channel_count, shift):
    values = np.dstack([build_ramp(1000) << shift] * channel_count).squeeze()
    path = write_png(tmp_path / "image", values, sBIT=bytes([12] * channel_count))
    assert_pixels_match(read_image(path, 32), 255 * 1000 / 4095 * RAMP)
    assert read_image(path, 32, VERSION_1_DEPTH_MAPPING).max() == 249


@pytest.mark.parametrize("depth_mapping", ["value_range", "bit_depth"])
def test_pil_image_is_converted_like_its_file(tmp_path, depth_mapping):
    png_path = write_png(tmp_path / "png", build_ramp(1000) << 4, sBIT=b"\x0c")
    tiff_path = tmp_path / "tiff"
    tiff_path.write_bytes(imagecodecs.tiff_encode(build_ramp(1100), photometric="miniswhite"))
    for path in (png_path, tiff_path):
        with Image.open(path) as image:
            assert np.array_equal(
                to_pixels(image, 32, depth_mapping), read_image(path, 32, depth_mapping)
            )


@pytest.mark.parametrize("channel_count", [1, 3])
def test_16_bit_transparent_colour_is_black(tmp_path, channel_count):
    values, expected = build_ramp(4095), GREY.copy()
    values[20], expected[20] = 5000, 0
    values = np.dstack([values] * channel_count).squeeze()
    path = write_png(tmp_path / "image", values, tRNS=struct.pack(">H", 5000) * channel_count)
    assert_pixels_match(read_image(path, 32), expected)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_16_bit_alpha_uses_its_full_range(tmp_path, channel_count):
    alpha = np.full((32, 32), 16383, np.uint16)
    path = write_png(tmp_path / "image", np.dstack([*[build_ramp(65535)] * channel_count, alpha]))
    assert_pixels_match(read_image(path, 32), GREY / 4)


@pytest.mark.parametrize(
    ("chunk_type", "prefix"),
    [("iCCP", b"profile\0\0"), ("zTXt", b"Comment\0\0"), ("iTXt", b"XML:com.adobe.xmp\0\1\0\0\0")],
)
def test_png_with_large_metadata_is_read(tmp_path, chunk_type, prefix):
    path = write_png(tmp_path / "image", GREY, **{chunk_type: prefix + zlib.compress(b" " * 2**21)})
    check_image(path)
    assert_pixels_match(read_image(path, 32), GREY)


@pytest.mark.parametrize("values", [GREY, build_ramp(4095)], ids=["8", "16"])
@pytest.mark.parametrize("order", [1, -1], ids=["thumbnail last", "thumbnail first"])
def test_tiff_thumbnail_is_ignored(tmp_path, values, order):
    path = write_tiff(tmp_path / "image", [(values, 0), (255 - GREY[::4, ::4], 1)][::order])
    check_image(path)
    assert_pixels_match(read_image(path, 32), GREY)


def test_16_bit_cmyk_tiff_is_converted_to_rgb(tmp_path):
    cmyk_values = np.dstack([*[65535 - build_ramp(65535)] * 3, build_ramp(0)])
    (tmp_path / "image").write_bytes(imagecodecs.tiff_encode(cmyk_values, photometric="separated"))
    assert_pixels_match(read_image(tmp_path / "image", 32), GREY)


def test_tiff_stack_with_a_thumbnail_is_rejected(tmp_path):
    path = write_tiff(tmp_path / "image", [(GREY, 0), (GREY[::4, ::4], 1), (GREY, 2)])
    with pytest.raises(TrajdistError, match="several frames"):
        check_image(path)


def test_8_bit_files_are_read_without_the_slow_imports(tmp_path):
    paths = [tmp_path / "image.png", tmp_path / "image.jpg"]
    for path in paths:
        Image.fromarray(GREY).save(path)
    script = (
        "import pathlib, sys; from trajdist.imaging.images import reject_volume_slices, read_image;"
        "paths = list(map(pathlib.Path, sys.argv[1:])); reject_volume_slices(paths);"
        "[read_image(path, 32) for path in paths];"
        "print(sys.modules.keys() & {'pydicom', 'imagecodecs'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, *paths], text=True) == "set()\n"
