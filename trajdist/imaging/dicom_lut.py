"""Read DICOM lookup tables (PS3.3 C.11.1.1, C.11.2.1.1 and C.7.6.3.1.5).

pydicom's functions are not used for these: they reject packed 8-bit entries and most bit depths,
and their index overflows in an 8-bit table of more than 256 entries.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from trajdist.imaging.dicom_header import get_numbers, get_value


class LookupTable(NamedTuple):
    """A DICOM lookup table, whose first entry is the output for `first_input_value`."""

    entries: NDArray[np.intp]
    first_input_value: int
    bit_count: int

    def map_values(self, values: NDArray[Any]) -> NDArray[np.intp]:
        """Look up `values`. Values outside the table map to its first or last entry."""
        indices = np.rint(values).astype(np.intp) - self.first_input_value
        return np.asarray(self.entries.take(indices, mode="clip"))


def read_lut(
    dataset: Dataset, input_range: tuple[float, float], keyword_prefix: str = "LUT"
) -> LookupTable | None:
    """Read a lookup table, or return None if it is absent or unusable.

    Args:
        dataset: The dataset that holds the table.
        input_range: The lowest and highest possible input. It determines whether the first input
            is signed, which an implicit VR does not record.
        keyword_prefix: The start of the keywords that end in `Descriptor` and `Data`.
    """
    descriptor = get_numbers(dataset, f"{keyword_prefix}Descriptor")
    data = get_value(dataset, f"{keyword_prefix}Data")
    if len(descriptor) != 3 or data is None:
        return None
    entry_count, first_input_value, bit_count = map(int, descriptor)
    entry_count = entry_count % 2**16 or 2**16
    is_implicit_vr, is_little_endian = dataset.original_encoding
    if isinstance(data, bytes):
        words = np.frombuffer(data, "<u2" if is_little_endian else ">u2", len(data) // 2)
    else:
        words = np.array(data, ndmin=1).astype(np.uint16)
    is_packed = entry_count > 1 and len(words) == (entry_count + 1) // 2
    entries = (words.astype("<u2").view(np.uint8) if is_packed else words)[:entry_count]
    if not len(entries):
        return None
    if is_implicit_vr:
        first_input_value %= 2**16
    if first_input_value >= 2**15 and (input_range[0] < 0 or first_input_value > input_range[1]):
        first_input_value -= 2**16
    if is_packed:
        bit_count = 8
    elif not 8 <= bit_count <= 16:
        bit_count = 16
    return LookupTable(entries.astype(np.intp), first_input_value, bit_count)
