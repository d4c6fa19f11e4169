"""Configure the C memory allocator."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def configure_malloc_retention() -> None:
    """Make glibc's malloc keep freed memory for reuse. With another C library, do nothing.

    By default, each large array gets a new memory mapping, which costs a page fault per page.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
