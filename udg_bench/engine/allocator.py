"""Tune the C allocator. This affects the whole process, so only commands do it, never an import."""

import ctypes
import os
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_LARGEST = 2**31 - 1


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, unless the user tunes the allocator.

    Otherwise every CPU step would page-fault its activations in again.
    """
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        if libc.mallopt(_MMAP_THRESHOLD, _LARGEST) or libc.mallopt(_MMAP_THRESHOLD, 32 << 20):  # the limit before 2.35
            libc.mallopt(_TRIM_THRESHOLD, _LARGEST)
