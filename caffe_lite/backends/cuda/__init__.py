"""The CUDA backend: custom kernels through CuPy, with cuDNN, cuBLASLt and CUDA graphs."""

import logging

from caffe_lite.backends.cuda import libraries
from caffe_lite.backends.cuda.library_checks import enable_fast_paths
from caffe_lite.backends.cuda.ops import CudaOps
from caffe_lite.errors import CaffeError, NoGpuError, PrecisionError

log = logging.getLogger("caffe_lite")


def open_gpu(device_id: int, precision: str, recheck: bool = False) -> CudaOps:
    """Open a GPU, and enable the fast paths that pass their checks.

    Args:
        device_id: The GPU's index, from 0.
        precision: "fp32", "tf32" or "bf16".
        recheck: Check the fast paths even if their results are cached.

    Raises:
        NoGpuError: If CuPy, the driver or that GPU is absent.
        PrecisionError: If the GPU cannot compute in `precision`.
        CaffeError: If the GPU is present but does not work.
    """
    cupy = libraries.load_cupy()
    try:
        device_count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise NoGpuError(f"no usable GPU was found ({error})") from None
    if not 0 <= device_id < device_count:
        raise NoGpuError(
            f"there is no GPU {device_id}; this machine has {device_count}, numbered from 0"
        )
    try:
        # Otherwise each return to the default device would allocate a context on GPU 0.
        cupy.cuda.Device(device_id).use()
        ops = CudaOps(cupy, device_id, precision)
        with ops.activate():
            ops.fast_paths = enable_fast_paths(ops, recheck)
            ops.synchronize()
    except PrecisionError:
        raise
    except Exception as error:  # A missing library or a bad driver raises almost any type.
        reason = libraries.summarize_error(error)
        raise CaffeError(f"GPU {device_id} cannot be used ({reason})") from error
    for name, status in ops.fast_paths.items():
        if status.error:
            log.warning("%s is off, so the GPU will be slower: %s", name, status.error)
    return ops
