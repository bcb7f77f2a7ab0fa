"""Arrays next to inaccessible pages, so that a kernel's out-of-bounds access ends the process.

Numba's bounds checks do not cover vector loads and stores.
"""

import ctypes
import math
import mmap

import numpy as np

_GUARD_BYTES = 16 * mmap.PAGESIZE
_PROT_NONE = 0


def allocate_guarded(shape, dtype=np.float32, guard_start=False):
    """Allocate an array that ends at a guard page or, with `guard_start`, starts after one."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    padded_count = byte_count + -byte_count % mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, padded_count + 2 * _GUARD_BYTES), np.uint8)
    for offset in 0, _GUARD_BYTES + padded_count:
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        status = ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(_GUARD_BYTES), _PROT_NONE)
        assert status == 0
    start = _GUARD_BYTES if guard_start else _GUARD_BYTES + padded_count - byte_count
    return memory[start : start + byte_count].view(dtype).reshape(shape)
