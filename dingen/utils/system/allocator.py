"""Keeping the C allocator from handing a training step's memory back to the system."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # From glibc's malloc.h.
_NEVER, _USUAL_MMAP_MAX = -1, 65536
_LARGEST_REUSED_BLOCK = 32 << 20
_MOST_KEPT_FREE = 256 << 20


def reuse_freed_memory() -> None:
    """Make glibc keep freed blocks, unless the user has tuned it through the environment.

    Otherwise each step on the CPU gives its activations back and takes a page fault for each 4 KB
    of them in the next.
    """
    if libc := _untuned_glibc():
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED_BLOCK)
        libc.mallopt(_TRIM_THRESHOLD, _MOST_KEPT_FREE)


@contextmanager
def all_freed_memory_kept() -> Iterator[None]:
    """For a while, keep blocks of any size. A large model's step frees gigabytes, and needs them again."""
    if not (libc := _untuned_glibc()):
        yield
        return
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        libc.mallopt(_MMAP_MAX, _USUAL_MMAP_MAX)
        reuse_freed_memory()
        libc.malloc_trim(0)


def _untuned_glibc() -> ctypes.CDLL | None:
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not is_tuned else None
