"""A pydicom decoder plugin for the JPEG variants that Pillow lacks.

These are 12-bit JPEG, lossless JPEG, JPEG-LS and parts of JPEG 2000. Of pydicom's built-in plugins,
GDCM does not decode 12-bit JPEG, and pylibjpeg's decoder is licensed under the GPL.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import imagecodecs
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

DECODERS: dict[uid.UID, Callable[..., Any]] = {
    uid.JPEGExtended12Bit: imagecodecs.jpeg8_decode,
    uid.JPEGLossless: imagecodecs.jpeg8_decode,
    uid.JPEGLosslessSV1: imagecodecs.jpeg8_decode,
    uid.JPEGLSLossless: imagecodecs.jpegls_decode,
    uid.JPEGLSNearLossless: imagecodecs.jpegls_decode,
    uid.JPEG2000: imagecodecs.jpeg2k_decode,
    uid.JPEG2000Lossless: imagecodecs.jpeg2k_decode,
    uid.HTJ2K: imagecodecs.jpeg2k_decode,
    uid.HTJ2KLossless: imagecodecs.jpeg2k_decode,
    uid.HTJ2KLosslessRPCL: imagecodecs.jpeg2k_decode,
}


def register_decoder_plugin() -> None:
    """Register this module with pydicom for each transfer syntax in `DECODERS`."""
    for transfer_syntax in DECODERS:
        get_decoder(transfer_syntax).add_plugin("imagecodecs", (__name__, decode_frame.__name__))


def is_available(transfer_syntax: uid.UID) -> bool:
    """Return whether this plugin decodes `transfer_syntax`. pydicom requires this name."""
    return transfer_syntax in DECODERS


def decode_frame(data: bytes, runner: DecodeRunner) -> bytes:
    """Decode one compressed frame to little-endian samples with interleaved channels.

    It also sets the `planar_configuration` option of `runner` to 0, to match the result.
    """
    decode = DECODERS[runner.transfer_syntax]
    if decode is imagecodecs.jpeg8_decode and runner.samples_per_pixel == 3:
        # Equal input and output colour spaces leave conversion to pydicom, which has the header.
        decode = partial(decode, colorspace="RGB", outcolorspace="RGB")
    values = decode(data)
    runner.set_option("planar_configuration", 0)
    return bytes(values.astype(f"<u{runner.bits_allocated // 8}").data)
