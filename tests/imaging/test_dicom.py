"""Each DICOM encoding of one ramp image must decode to that ramp."""

import os
from functools import partial

import imagecodecs
import numpy as np
import pytest
from pydicom import Dataset, uid

from tests.dicom import write_dicom
from trajdist.errors import TrajdistError
from trajdist.imaging.images import check_image, read_image

RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)


def quantize(values, dtype=np.uint16):
    return np.rint(values).astype(dtype)


def build_lut(values, first_input_value, bit_count):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [len(values), first_input_value, bit_count])
    item.add_new("LUTData", "US", quantize(values).tolist())
    return [item]


def build_palette(values):
    fields = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour in ("Red", "Green", "Blue"):
        fields[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        fields[f"{colour}PaletteColorLookupTableData"] = quantize(values).tobytes()
    return fields


RAMP_8, RAMP_12 = quantize(255 * RAMP, np.uint8), quantize(4095 * RAMP)
BITS_12 = {"BitsStored": 12}
INVERTED = {"PhotometricInterpretation": "MONOCHROME1"}
WINDOW = {"WindowCenter": 1500, "WindowWidth": 1001}
SQUARE_CURVE = np.linspace(0, 1, 4096) ** 2
ENCODINGS = {
    "8 bits": (RAMP_8, {}),
    "12 bits": (RAMP_12, BITS_12),
    "12 bits declared as 16": (RAMP_12, {}),
    "16 bits": (quantize(65535 * RAMP), {}),
    "signed": (quantize(4095 * RAMP - 2048, np.int16), BITS_12),
    "rgb": (np.dstack([RAMP_8] * 3), {}),
    "palette": (255 - RAMP_8, build_palette(np.linspace(65535, 0, 256))),
    "monochrome1": (4095 - RAMP_12, BITS_12 | INVERTED | {"PresentationLUTShape": "INVERSE"}),
    "monochrome1 declared as 16 bits": (4095 - RAMP_12, INVERTED),
    "window": (quantize(1000 + 1000 * RAMP), WINDOW),
    "two windows": (
        quantize(1000 + 1000 * RAMP),
        {"WindowCenter": [1500, 9], "WindowWidth": [1001, 9]},
    ),
    "empty window": (RAMP_12, {"WindowCenter": None, "WindowWidth": None, "RescaleSlope": None}),
    "window on monochrome1": (quantize(2000 - 1000 * RAMP), WINDOW | INVERTED),
    "rescale": (RAMP_12 + 500, {"RescaleSlope": 1, "RescaleIntercept": -500}),
    "rescale and window": (
        quantize(1012 + 500 * RAMP),
        WINDOW | {"RescaleSlope": 2, "RescaleIntercept": -1024},
    ),
    "slope alone": (quantize(1000 + 1000 * RAMP) * 2, WINDOW | {"RescaleSlope": 0.5}),
    "padding": (
        np.where(RAMP > 0, quantize(4095 * RAMP - 2048, np.int16), np.int16(-32768)),
        {"PixelPaddingValue": -32768},
    ),
    "negative slope": (
        quantize(2000 - 1000 * RAMP),
        WINDOW | {"RescaleSlope": -1, "RescaleIntercept": 3000},
    ),
    "sigmoid": (
        quantize(1500 - 1001 / 4 * np.log(1 / RAMP.clip(0.003, 0.997) - 1)),
        WINDOW | {"VOILUTFunction": "SIGMOID"},
    ),
    "voi lut": (
        quantize(100 + 4095 * RAMP**0.5),
        WINDOW | {"VOILUTSequence": build_lut(4095 * SQUARE_CURVE, 100, 12)},
    ),
    "voi lut of 8 bits": (
        quantize(4095 * RAMP**0.5),
        {"VOILUTSequence": build_lut(255 * SQUARE_CURVE, 0, 8)},
    ),
    "modality lut": (
        quantize(4095 * RAMP**0.5),
        {"ModalityLUTSequence": build_lut(65535 * SQUARE_CURVE, 0, 16)},
    ),
    "implicit": (RAMP_12, BITS_12 | {"transfer_syntax": uid.ImplicitVRLittleEndian}),
    "deflated": (RAMP_12, BITS_12 | {"transfer_syntax": uid.DeflatedExplicitVRLittleEndian}),
    "rle": (RAMP_12, BITS_12 | {"transfer_syntax": uid.RLELossless}),
    "jpeg 2000": (
        RAMP_12,
        BITS_12
        | {
            "transfer_syntax": uid.JPEG2000Lossless,
            "encode_frame": partial(imagecodecs.jpeg2k_encode, codecformat="j2k", bitspersample=12),
        },
    ),
    "jpeg-ls": (
        RAMP_12,
        BITS_12
        | {"transfer_syntax": uid.JPEGLSLossless, "encode_frame": imagecodecs.jpegls_encode},
    ),
    "jpeg baseline": (
        RAMP_8,
        {
            "transfer_syntax": uid.JPEGBaseline8Bit,
            "encode_frame": partial(imagecodecs.jpeg8_encode, level=100),
        },
    ),
    "jpeg extended": (
        RAMP_12,
        BITS_12
        | {
            "transfer_syntax": uid.JPEGExtended12Bit,
            "encode_frame": partial(imagecodecs.jpeg8_encode, level=100, bitspersample=12),
        },
    ),
    "jpeg lossless": (
        RAMP_12,
        BITS_12
        | {
            "transfer_syntax": uid.JPEGLosslessSV1,
            "encode_frame": partial(imagecodecs.jpeg8_encode, lossless=True, bitspersample=12),
        },
    ),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_decodes_to_the_same_pixels(tmp_path, encoding):
    values, fields = ENCODINGS[encoding]
    check_image(path := write_dicom(tmp_path / "image", values, **fields))
    pixels = read_image(path, 32)
    assert pixels.shape == (1, 32, 32)
    assert np.abs(pixels - np.rint(255 * RAMP)).max() <= 1


def test_values_outside_the_window_are_black_or_white(tmp_path):
    (pixels,) = read_image(write_dicom(tmp_path / "image", RAMP_12, **WINDOW), 32)
    assert set(pixels[RAMP_12 < 1000]) == {0}
    assert set(pixels[RAMP_12 > 2000]) == {255}


def test_dark_image_uses_its_declared_bit_depth(tmp_path):
    assert read_image(write_dicom(tmp_path / "image", RAMP_12 // 5, **BITS_12), 32).max() == 51


def test_window_that_excludes_all_values_is_rejected(tmp_path):
    path = write_dicom(tmp_path / "image", RAMP_12 + 9, WindowCenter=0, WindowWidth=1)
    with pytest.raises(TrajdistError, match="maps all values to one grey level"):
        read_image(path, 32)


def test_pixel_spacing_determines_the_aspect_ratio(tmp_path):
    path = write_dicom(tmp_path / "image", np.full((32, 32), 255, np.uint8), PixelSpacing=[1, 2])
    assert read_image(path, 16)[0].mean(axis=1).tolist() == [0] * 4 + [255] * 8 + [0] * 4


def test_header_check_rejects_multi_frame_oversized_and_truncated_files(tmp_path):
    write_dicom(tmp_path / "cine", np.stack([RAMP_8] * 4))
    write_dicom(tmp_path / "oversized", RAMP_8, Rows=20_000, Columns=20_000)
    os.truncate(write_dicom(tmp_path / "partial", RAMP_12), 1500)
    expected_messages = {"cine": "several frames", "oversized": "limit", "partial": "is truncated"}
    for file_name, expected_message in expected_messages.items():
        with pytest.raises(TrajdistError, match=f"{file_name} .*{expected_message}"):
            check_image(tmp_path / file_name)
