"""The CPU's memory, copies and thread pool."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from caffe_lite.backends.cpu.kernels.elementwise import TRANSPOSE_BLOCK_SIZE, transpose_matrices
from caffe_lite.backends.cpu.threads import ThreadPool
from caffe_lite.backends.device import FLOAT32, Array, Device, Shape, count_bytes

_CACHE_LINE_BYTES = 64


class CpuDevice(Device):
    """The base of the CPU's families of operations."""

    xp = np
    on_host = True

    def __init__(self) -> None:
        super().__init__()
        self.thread_pool = ThreadPool()
        self.run_parallel = self.thread_pool.run_parallel
        thread_count = self.thread_pool.thread_count
        self.name = "CPU (1 thread)" if thread_count == 1 else f"CPU ({thread_count} threads)"

    def activate(self) -> AbstractContextManager[Any]:
        return self.thread_pool.reserve_cores()

    def empty(self, shape: Shape, dtype: Any = FLOAT32) -> Array:
        byte_count = count_bytes(shape, dtype)
        storage = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
        aligned_start = -storage.ctypes.data % _CACHE_LINE_BYTES
        return storage[aligned_start : aligned_start + byte_count].view(dtype).reshape(shape)

    def view_bytes(self, storage: Array, shape: Shape, dtype: Any) -> Array:
        return np.ndarray(shape, dtype, storage)

    def upload(self, host_array: np.ndarray, out: Array) -> None:
        out[...] = host_array

    def download(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def copy(self, source: Array, out: Array) -> None:
        if source.size != out.size:
            out[..., : source.shape[-1]] = source[..., : out.shape[-1]]
            out[..., source.shape[-1] :] = 0
        elif source.flags.c_contiguous and out.flags.c_contiguous:
            self.run_parallel(_copy_range, out.size, out.size // 2, source.ravel(), out.ravel())
        else:
            out[...] = source.reshape(out.shape)

    def clear(self, out: Array) -> None:
        self.run_parallel(_clear_range, out.size, out.size // 4, out.reshape(-1))

    def transpose(self, source: Array, out: Array, accumulate: bool = False) -> None:
        block_count = len(source) * -(-max(source.shape[1:]) // TRANSPOSE_BLOCK_SIZE)
        self.run_parallel(transpose_matrices, block_count, 2 * out.size, source, out, accumulate)


def count_rows(feature_map: Array) -> int:
    """Return N * H for an (N, H, W, C) array, which is the item count of most kernels."""
    return int(feature_map.shape[0] * feature_map.shape[1])


def _copy_range(start: int, stop: int, source: Array, out: Array) -> None:
    np.copyto(out[start:stop], source[start:stop])


def _clear_range(start: int, stop: int, out: Array) -> None:
    out[start:stop].fill(0)
