"""The compute backends. Each is loaded on first use, because Numba and CuPy are slow to import."""

from functools import cache

from caffe_lite.backends.ops import Ops


@cache
def get_cpu_ops() -> Ops:
    """Return the process's CPU backend."""
    from caffe_lite.backends.cpu.ops import CpuOps

    return CpuOps()


@cache
def get_gpu_ops(device_id: int, precision: str, /) -> Ops:
    """Return the process's CUDA backend for one GPU and one of `PRECISIONS`.

    Raises:
        CaffeError: The GPU cannot be used. The message gives the reason.
    """
    from caffe_lite.backends.cuda import open_gpu

    return open_gpu(device_id, precision)
