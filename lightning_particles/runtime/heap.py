"""Keep glibc from returning a step's activations to the system, only to fault them in again at the next step.

A population's tensors are many times one model's, so they pass thresholds that one model stays under.
"""

import ctypes
import os
import platform

# The parameter numbers of mallopt(3).
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# The highest mmap threshold that glibc picks by itself. It then trims above twice that.
_LARGEST_REUSED = 32 << 20
_NEVER = 2**31 - 1
_USER_SETTINGS = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}


def keep_freed_memory(device_type: str) -> None:
    if libc := _tunable_libc(device_type):
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED)
        libc.mallopt(_TRIM_THRESHOLD, _NEVER)


def return_freed_memory(device_type: str) -> None:
    """glibc cannot go back to adapting its thresholds, so this leaves those that it reaches with large tensors."""
    if libc := _tunable_libc(device_type):
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_REUSED)
        libc.malloc_trim(0)


def _tunable_libc(device_type: str) -> ctypes.CDLL | None:
    """None on an accelerator, under another C library, or if the user has set the allocator up."""
    if os.environ.keys() & _USER_SETTINGS or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    return ctypes.CDLL(None) if device_type == "cpu" and platform.libc_ver()[0] == "glibc" else None
