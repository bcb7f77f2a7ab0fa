"""Lazy imports of the NVIDIA libraries, which are optional and slow to load."""

import importlib.util
import os
import sys
from typing import Any

from caffe_lite.errors import CaffeError, NoGpuError, PrecisionError
from caffe_lite.fileio.writing import make_output_directory

INSTALL_HINT = "install caffe_lite with its cuda12 or cuda13 extra"


def load_cupy() -> Any:
    """Import CuPy, or raise NoGpuError with what to install."""
    if importlib.util.find_spec("cupy") and "CUPY_CACHE_DIR" not in os.environ:
        try:
            make_output_directory(os.path.expanduser("~/.cupy/kernel_cache"))
        except CaffeError:
            # CuPy imports only if its cache directory exists, even when it writes nothing there.
            os.environ.update(CUPY_CACHE_DIR=os.path.dirname(__file__), CUPY_CACHE_IN_MEMORY="1")
    try:
        import cupy
    except ImportError as error:
        reason = "is not installed" if error.name == "cupy" else f"does not load ({error})"
        raise NoGpuError(f"a GPU needs CuPy, which {reason}: {INSTALL_HINT}") from None
    return cupy


def load_bfloat16() -> Any:
    """Return the NumPy scalar type of bf16."""
    try:
        from ml_dtypes import bfloat16
    except ImportError:
        raise PrecisionError(f"bf16 needs the ml-dtypes package: {INSTALL_HINT}") from None
    return bfloat16


def load_cublaslt() -> Any:
    """Import nvmath's cuBLASLt bindings."""
    from nvmath.bindings import cublasLt

    return cublasLt


def load_nccl() -> Any:
    """Import CuPy's NCCL bindings."""
    from cupy.cuda import nccl

    if not nccl.available:
        raise CaffeError(f"several GPUs need NCCL, which is for Linux only: {INSTALL_HINT}")
    return nccl


def load_cudnn() -> Any:
    """Import the cuDNN frontend."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    # cuDNN and its frontend open these by bare name, which does not find them in a wheel.
    for name in ("cudart", "nvrtc", "cublasLt", "cudnn"):
        load_nvidia_dynamic_lib(name)
    # The frontend would import PyTorch, if that is installed, which takes seconds.
    modules: dict[str, Any] = sys.modules
    hides_torch = modules.setdefault("torch", None) is None
    try:
        import cudnn
    finally:
        if hides_torch:
            del modules["torch"]
    return cudnn


def summarize_error(error: BaseException) -> str:
    """Return the first line of the message, or the type's name if the message is empty."""
    return str(error).strip().split("\n")[0] or type(error).__name__
