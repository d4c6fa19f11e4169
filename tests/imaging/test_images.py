import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image

from trajdist.errors import TrajdistError
from trajdist.imaging.images import check_image, read_image

RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)
GREY = np.rint(RAMP * 255).astype(np.uint8)
ROTATE_CLOCKWISE = 6  # the EXIF orientation of an image that a viewer must rotate by 90 degrees


@pytest.fixture
def round_trip_image(tmp_path):
    def save_and_read_image(image, file_name="image.png", image_size=32, **options):
        image.save(tmp_path / file_name, **options)
        return read_image(tmp_path / file_name, image_size)

    return save_and_read_image


def build_16_bit_ramp(bit_count):
    return np.rint(RAMP * (2**bit_count - 1)).astype(np.uint16)


def assert_is_ramp(pixels):
    assert pixels.shape == (1, 32, 32)
    assert np.abs(pixels.astype(int) - GREY).max() <= 1


@pytest.mark.parametrize("file_name", ["image.png", "image.tif"])
@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
def test_grey_image_has_one_channel_in_every_mode(round_trip_image, mode, file_name):
    assert np.array_equal(
        round_trip_image(Image.fromarray(GREY).convert(mode), file_name), GREY[None]
    )


@pytest.mark.parametrize("file_name", ["image.png", "image.tif"])
@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
def test_16_bit_grey_is_scaled_to_the_full_range(round_trip_image, bit_count, file_name):
    assert_is_ramp(round_trip_image(Image.fromarray(build_16_bit_ramp(bit_count)), file_name))


OPAQUE = np.full((32, 32), 65535, dtype=np.uint16)
ENCODERS_16_BIT = {
    "png rgb": lambda values: imagecodecs.png_encode(np.dstack([values] * 3)),
    "png rgba": lambda values: imagecodecs.png_encode(np.dstack([values, values, values, OPAQUE])),
    "png grey with alpha": lambda values: imagecodecs.png_encode(np.dstack([values, OPAQUE])),
    "tiff rgb": lambda values: imagecodecs.tiff_encode(np.dstack([values] * 3), photometric="rgb"),
    "tiff planes": lambda values: imagecodecs.tiff_encode(
        np.stack([values] * 3), photometric="rgb", planarconfig="separate"
    ),
    "tiff lzw": lambda values: imagecodecs.tiff_encode(values, compression="lzw"),
    "tiff big-endian": lambda values: imagecodecs.tiff_encode(values, byteorder=">"),
    "tiff white is zero": lambda values: imagecodecs.tiff_encode(
        values.max() - values, photometric="miniswhite"
    ),
}


@pytest.mark.parametrize("bit_count", [12, 16])
@pytest.mark.parametrize("encoding", ENCODERS_16_BIT)
def test_16_bit_encodings_decode_to_the_same_pixels(tmp_path, encoding, bit_count):
    (tmp_path / "image").write_bytes(ENCODERS_16_BIT[encoding](build_16_bit_ramp(bit_count)))
    assert_is_ramp(read_image(tmp_path / "image", 32))


@pytest.mark.parametrize("level", [4096, 32767, 65535])
def test_burnt_in_text_does_not_darken_a_twelve_bit_image(round_trip_image, level):
    values = build_16_bit_ramp(12)
    values[-1, -1] = level
    assert_is_ramp(round_trip_image(Image.fromarray(values)))


@pytest.mark.parametrize("file_name", ["image.png", "image.tif"])
@pytest.mark.parametrize("values", [GREY, build_16_bit_ramp(12)], ids=["8", "12"])
def test_exif_orientation_is_applied_to_png_and_tiff(round_trip_image, file_name, values):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_CLOCKWISE
    assert_is_ramp(round_trip_image(Image.fromarray(np.rot90(values)), file_name, exif=exif))


@pytest.mark.parametrize("file_name", ["image.png", "image.tif"])
def test_multi_frame_file_is_rejected(round_trip_image, file_name):
    with pytest.raises(TrajdistError, match=f"{file_name} is a volume or has several frames"):
        round_trip_image(
            Image.fromarray(GREY), file_name, save_all=True, append_images=[Image.fromarray(GREY.T)]
        )


def test_volume_is_recognized_by_its_suffix(tmp_path):
    (tmp_path / "brain.nii.gz").write_bytes(bytes(400))
    with pytest.raises(TrajdistError, match=r"brain\.nii\.gz is a volume"):
        check_image(tmp_path / "brain.nii.gz")


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_header_check_rejects_an_oversized_image(tmp_path, side):
    Image.fromarray(GREY).save(path := tmp_path / "oversized.png")
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(TrajdistError, match="over the limit of 150,000,000 pixels"):
        check_image(path)


def test_colour_image_has_three_channels(round_trip_image):
    assert round_trip_image(Image.new("RGB", (8, 8), (10, 20, 30)))[:, 5, 5].tolist() == [
        10,
        20,
        30,
    ]


def test_exif_orientation_is_applied_to_jpeg(round_trip_image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = ROTATE_CLOCKWISE
    pixels = round_trip_image(Image.fromarray(np.rot90(GREY)), "image.jpg", exif=exif, quality=98)
    assert np.abs(pixels.astype(int) - GREY).max() <= 3


def test_aspect_ratio_is_preserved(round_trip_image):
    (pixels,) = round_trip_image(Image.new("L", (200, 100), 255), image_size=16)
    assert pixels.mean(axis=1).tolist() == [0] * 4 + [255] * 8 + [0] * 4


def test_error_names_the_unreadable_file(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "complete.png")
    (tmp_path / "truncated.png").write_bytes((tmp_path / "complete.png").read_bytes()[:60])
    (tmp_path / "text.png").write_text("not an image")
    for file_name in ("truncated.png", "text.png", "absent.png"):
        with pytest.raises(TrajdistError, match=file_name):
            read_image(tmp_path / file_name, 32)
