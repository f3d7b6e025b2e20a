"""Keeping the C allocator from handing a training step's memory back to the system."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_LARGEST_REUSED_BLOCK = 32 << 20
_MOST_KEPT_FREE = 256 << 20


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks, unless the user has tuned it through the environment.

    Otherwise each step on the CPU gives its activations back and takes a page fault for each 4 KB
    of them in the next.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)
        libc.mallopt(_TRIM_THRESHOLD, _MOST_KEPT_FREE)
