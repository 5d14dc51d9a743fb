"""Tune glibc's allocator. That cannot be undone, so only the command's own process and the loader's workers do it."""

import ctypes
import platform

# M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX of malloc.h: never shrink the heap, and serve every thread from it.
_MALLOC_OPTIONS = {-1: -1, -4: 0, -8: 1}


def keep_freed_memory() -> None:
    """Keep glibc from unmapping the memory that XLA's CPU backend or the loader allocates and frees at every step.

    In a virtual machine, faulting those pages back in can take as long as the step.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
