"""Less common DICOM encodings and nonconforming headers must give the same ramp as plain ones."""

from functools import partial
from typing import get_args

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from tests.dicom import write_dicom
from trajdist.errors import TrajdistError
from trajdist.imaging.depth import DepthMapping
from trajdist.imaging.images import check_image, is_dicom, read_image, reject_volume_slices

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")

RAMP = np.linspace(0, 1, 32 * 32).reshape(32, 32)
EXPECTED = np.rint(255 * RAMP)
SQUARE_CURVE = np.linspace(0, 1, 4096) ** 2
IMPLICIT = {"transfer_syntax": uid.ImplicitVRLittleEndian}
BITS_12 = {"BitsStored": 12}
WINDOW = {"WindowCenter": 1500, "WindowWidth": 1001}


def quantize(values, dtype=np.uint16):
    return np.rint(values).astype(dtype)


def build_items(**fields):
    item = Dataset()
    item.update(fields)
    return [item]


def build_lut(data, descriptor):
    item = Dataset()
    item.add_new("LUTDescriptor", "US", [value % 2**16 for value in descriptor])
    item.add_new("LUTData", "OW", data.tobytes())
    return [item]


def build_palette(
    entries, bit_count, data_keyword_format="{}PaletteColorLookupTableData", entry_count=None
):
    fields = {"PhotometricInterpretation": "PALETTE COLOR"}
    for colour in ("Red", "Green", "Blue"):
        descriptor = [entry_count or len(entries), 0, bit_count]
        fields[f"{colour}PaletteColorLookupTableDescriptor"] = descriptor
        fields[data_keyword_format.format(colour)] = entries.tobytes()
    return fields


def assert_is_ramp(pixels, expected=EXPECTED):
    assert pixels.shape == (1, 32, 32)
    assert np.abs(pixels - expected).max() <= 1


RAMP_12 = quantize(4095 * RAMP)
SIGNED_RAMP_12 = quantize(4095 * RAMP - 2048, np.int16)
WINDOWED_RAMP = quantize(1000 + 1000 * RAMP)  # spans WINDOW
SQRT_RAMP = quantize(4095 * RAMP**0.5)  # SQUARE_CURVE maps it back to a linear ramp
VOI_GROUP = build_items(FrameVOILUTSequence=build_items(**WINDOW))
ENCODINGS = {
    "high bit 15": (RAMP_12 << 4, BITS_12 | {"HighBit": 15}),
    "high bit that the data contradicts": (RAMP_12, BITS_12 | {"HighBit": 15}),
    "16-bit rgb": (np.dstack([quantize(65535 * RAMP)] * 3), {}),
    "12-bit ybr": (
        np.dstack([RAMP_12, *[np.full_like(RAMP_12, 2048)] * 2]),
        BITS_12 | {"PhotometricInterpretation": "YBR_FULL"},
    ),
    "8-bit palette of 4096 entries": (
        SQRT_RAMP,
        BITS_12 | build_palette(quantize(255 * SQUARE_CURVE, np.uint8), 8),
    ),
    "8-bit palette in words": (SQRT_RAMP, BITS_12 | build_palette(quantize(255 * SQUARE_CURVE), 8)),
    "segmented palette": (
        RAMP_12,
        BITS_12
        | build_palette(
            quantize([0, 1, 0, 1, 4095, 65535]), 16, "Segmented{}PaletteColorLookupTableData", 4096
        ),
    ),
    "shared window": (WINDOWED_RAMP, {"SharedFunctionalGroupsSequence": VOI_GROUP}),
    "per-frame window and shared rescale": (
        quantize(1012 + 500 * RAMP),
        {
            "WindowCenter": 9,
            "WindowWidth": 9,
            "PerFrameFunctionalGroupsSequence": VOI_GROUP,
            "SharedFunctionalGroupsSequence": build_items(
                PixelValueTransformationSequence=build_items(RescaleSlope=2, RescaleIntercept=-1024)
            ),
        },
    ),
    "packed voi lut": (
        SQRT_RAMP,
        {"VOILUTSequence": build_lut(quantize(255 * SQUARE_CURVE, np.uint8), [4096, 0, 8])},
    ),
    "voi lut of 9 bits": (
        SQRT_RAMP,
        {"VOILUTSequence": build_lut(quantize(511 * SQUARE_CURVE), [4096, 0, 9])},
    ),
    "voi lut one entry short": (
        SQRT_RAMP,
        {"VOILUTSequence": build_lut(quantize(4095 * SQUARE_CURVE[:-1]), [4096, 0, 12])},
    ),
    "negative first voi input after a rescale": (
        SQRT_RAMP,
        IMPLICIT
        | {"RescaleSlope": 1, "RescaleIntercept": -1024}
        | {"VOILUTSequence": build_lut(quantize(4095 * SQUARE_CURVE), [4096, -1024, 12])},
    ),
    "negative first modality input": (
        SQRT_RAMP.astype(np.int16) - 2048,
        IMPLICIT
        | {"ModalityLUTSequence": build_lut(quantize(4095 * SQUARE_CURVE), [4096, -2048, 12])},
    ),
    "first voi input above 32767 with signed pixels": (
        SIGNED_RAMP_12,
        IMPLICIT
        | BITS_12
        | {"RescaleSlope": 1, "RescaleIntercept": 42048}
        | {"VOILUTSequence": build_lut(quantize(np.arange(4096)), [4096, 40000, 12])},
    ),
    "window narrower than 1": (
        RAMP_12,
        {"RescaleSlope": 0.0001, "RescaleIntercept": 0}
        | {"WindowCenter": 0.20475, "WindowWidth": 0.4095},
    ),
    "empty voi function": (WINDOWED_RAMP, WINDOW | {"VOILUTFunction": ""}),
    "unknown voi function": (WINDOWED_RAMP, WINDOW | {"VOILUTFunction": "GAMMA"}),
    "empty voi lut item": (WINDOWED_RAMP, WINDOW | {"VOILUTSequence": build_items()}),
    "empty second window": (WINDOWED_RAMP, {"WindowCenter": b"1500\\ ", "WindowWidth": b"1001\\ "}),
    "decimal comma": (WINDOWED_RAMP, {"WindowCenter": b"1500,0", "WindowWidth": b"1001,0"}),
    "rgb with empty planar configuration": (
        np.dstack([quantize(255 * RAMP, np.uint8)] * 3),
        {"PlanarConfiguration": None},
    ),
}
MALFORMED_ATTRIBUTES = [
    {"WindowCenter": b"none", "WindowWidth": b"none"},
    {"WindowCenter": b"NaN ", "WindowWidth": 100},
    {"WindowCenter": 100, "WindowWidth": -1},
    {"WindowWidth": 100},
    {"RescaleSlope": b"none", "RescaleIntercept": b"none"},
    {"RescaleSlope": [1, 1], "RescaleIntercept": [0, 0]},
    {"ModalityLUTSequence": build_items()},
    {"PixelSpacing": 0.2},
    {"PixelSpacing": b"a\\b "},
    {"PixelSpacing": [0.2, 0.2, 1]},
    {"PixelAspectRatio": [0, 0]},
    {"NumberOfFrames": b"one "},
    {"NumberOfFrames": -1},
    {"PixelPaddingValue": b""},
    {"PixelPaddingValue": b"abc"},
    {"PhotometricInterpretation": b"monochrome2 "},
    {"SamplesPerPixel": None},
    {"HighBit": 16},
    {"ImagePositionPatient": b"a\\b "},
    {"SharedFunctionalGroupsSequence": []},
]
ENCODINGS |= {str(fields): (RAMP_12, BITS_12 | fields) for fields in MALFORMED_ATTRIBUTES}
CODECS = {
    "native": (uid.ExplicitVRLittleEndian, None),
    "rle": (uid.RLELossless, None),
    "jpeg lossless": (uid.JPEGLosslessSV1, partial(imagecodecs.jpeg8_encode, lossless=True)),
    "jpeg-ls": (uid.JPEGLSLossless, imagecodecs.jpegls_encode),
    "jpeg 2000": (uid.JPEG2000Lossless, partial(imagecodecs.jpeg2k_encode, codecformat="j2k")),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_encoding_gives_the_ramp_under_every_mapping(tmp_path, name):
    values, fields = ENCODINGS[name]
    check_image(path := write_dicom(tmp_path / "image", values, **fields))
    for depth_mapping in get_args(DepthMapping):
        assert_is_ramp(read_image(path, 32, depth_mapping))


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("overlay", [0, 0x8000])
def test_bits_above_bits_stored_are_ignored(tmp_path, codec, is_signed, overlay):
    values = (SIGNED_RAMP_12.view(np.uint16) if is_signed else RAMP_12) & 0xFFF
    values[::3] |= overlay
    transfer_syntax, encode_frame = CODECS[codec]
    if codec == "jpeg lossless":
        encode_frame = partial(encode_frame, bitspersample=16)
    path = write_dicom(tmp_path / "image", values, transfer_syntax, encode_frame)
    dataset = pydicom.dcmread(path)
    dataset.update({"BitsStored": 12, "HighBit": 11, "PixelRepresentation": int(is_signed)})
    dataset.save_as(path)
    assert_is_ramp(read_image(path, 32))


@pytest.mark.parametrize("bit_count", [12, 16])
def test_signed_jpeg_2000_codestream_is_decoded(tmp_path, bit_count):
    transfer_syntax, encode_frame = CODECS["jpeg 2000"]
    encode_frame = partial(encode_frame, bitspersample=bit_count)
    path = write_dicom(tmp_path / "image", SIGNED_RAMP_12, transfer_syntax, encode_frame, **BITS_12)
    assert_is_ramp(read_image(path, 32))


def test_lossy_overshoot_stays_white(tmp_path):
    values = RAMP_12.copy()
    values[-1, -1] = 4100
    path = write_dicom(tmp_path / "image", values, uid.JPEG2000, CODECS["jpeg 2000"][1], **BITS_12)
    assert_is_ramp(read_image(path, 32))


def test_signed_data_uses_its_declared_range(tmp_path):
    path = write_dicom(tmp_path / "image", SIGNED_RAMP_12 // 2, **BITS_12)
    assert_is_ramp(read_image(path, 32), 64 + 127.5 * RAMP)


@pytest.mark.parametrize("depth_mapping", get_args(DepthMapping))
@pytest.mark.parametrize(
    ("values", "padding", "fields"),
    [
        (RAMP_12, 60000, {"PixelPaddingValue": 60000}),
        (
            RAMP_12,
            60000 + np.arange(32),
            {"PixelPaddingValue": 60031, "PixelPaddingRangeLimit": 60000},
        ),
        (
            SIGNED_RAMP_12,
            -3000 + np.arange(32),
            {"PixelPaddingValue": -3000, "PixelPaddingRangeLimit": -2900},
        ),
        (SIGNED_RAMP_12, -2500, {"PixelPaddingValue": 2**16 - 2500}),
        (WINDOWED_RAMP, 4000, WINDOW | {"PixelPaddingValue": 4000}),
        (
            3000 - WINDOWED_RAMP,
            0,
            WINDOW | {"PixelPaddingValue": 0, "PhotometricInterpretation": "MONOCHROME1"},
        ),
    ],
)
def test_padding_is_black_and_outside_the_range(tmp_path, depth_mapping, values, padding, fields):
    values, expected = values.copy(), EXPECTED.copy()
    values[5], expected[5] = padding, 0
    path = write_dicom(tmp_path / "image", values, **fields)
    assert_is_ramp(read_image(path, 32, depth_mapping), expected)


def test_dark_16_bit_colour_is_not_brightened(tmp_path):
    rgb_path = write_dicom(tmp_path / "rgb", np.dstack([quantize(16000 * RAMP)] * 3))
    palette = build_palette(quantize(np.linspace(0, 65535, 4096)), 16)
    palette_path = write_dicom(tmp_path / "palette", quantize(1000 * RAMP), **BITS_12, **palette)
    for path in (rgb_path, palette_path):
        assert_is_ramp(read_image(path, 32), 62.3 * RAMP)


@pytest.mark.parametrize(
    "fields",
    [
        {"NominalScannedPixelSpacing": [1, 2]},
        {"PixelSpacing": 1, "ImagerPixelSpacing": [1, 2]},
        {
            "SharedFunctionalGroupsSequence": build_items(
                PixelMeasuresSequence=build_items(PixelSpacing=[1, 2])
            )
        },
    ],
)
def test_every_spacing_attribute_sets_the_aspect_ratio(tmp_path, fields):
    path = write_dicom(tmp_path / "image", np.full((32, 32), 255, np.uint8), **fields)
    assert read_image(path, 16)[0].mean(axis=1).tolist() == [0] * 4 + [255] * 8 + [0] * 4


@pytest.mark.parametrize("removed_byte_count", [128, 132])
def test_file_without_a_preamble_is_read(tmp_path, removed_byte_count):
    path = write_dicom(tmp_path / "image", RAMP_12, uid.RLELossless, **BITS_12)
    path.write_bytes(path.read_bytes()[removed_byte_count:])
    assert_is_ramp(read_image(path, 32))


@pytest.mark.parametrize("preamble", [None, bytes(128)], ids=["bare", "preamble"])
@pytest.mark.parametrize(("implicit_vr", "byte_order"), [(True, "<"), (False, "<"), (False, ">")])
def test_file_without_a_transfer_syntax_is_read(tmp_path, preamble, implicit_vr, byte_order):
    path = write_dicom(tmp_path / "image", RAMP_12, **BITS_12)
    dataset = pydicom.dcmread(path)
    dataset.preamble, dataset.file_meta = preamble, FileMetaDataset()
    dataset.PixelData = RAMP_12.astype(f"{byte_order}u2").tobytes()
    encoding = {"implicit_vr": implicit_vr, "little_endian": byte_order == "<"}
    pydicom.dcmwrite(path, dataset, force_encoding=True, **encoding)
    assert_is_ramp(read_image(path, 32))


def test_other_binary_files_are_not_dicom(tmp_path):
    for content in (b"", bytes(400), b"\x08\x00" + bytes(range(1, 200)), b"DICM is a prefix"):
        (tmp_path / "file").write_bytes(content)
        assert not is_dicom(tmp_path / "file")


@pytest.mark.parametrize(
    ("values", "fields", "expected_message"),
    [
        (np.stack([RAMP_12] * 2), {"NumberOfFrames": None}, "several frames"),
        (RAMP_12, {"PixelRepresentation": None}, "no valid PixelRepresentation"),
    ],
)
def test_undecodable_header_error_names_the_cause(tmp_path, values, fields, expected_message):
    with pytest.raises(TrajdistError, match=expected_message):
        read_image(write_dicom(tmp_path / "image", values, **fields), 32)


def test_slices_of_one_series_are_a_volume_and_key_slices_are_not(tmp_path):
    def write_slice(series, index):
        fields = {"SeriesInstanceUID": f"1.2.{series}", "ImagePositionPatient": [0, 0, index]}
        return write_dicom(tmp_path / f"{series}-{index}", RAMP_12, **fields)

    key_slices = [write_slice(series, series) for series in range(3)]
    reject_volume_slices([*key_slices, write_slice(0, 1)])
    with pytest.raises(TrajdistError, match=r"0-0 is a slice of a volume.*3 of the inputs"):
        reject_volume_slices([*key_slices, write_slice(0, 1), write_slice(0, 2)])
