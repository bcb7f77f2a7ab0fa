"""The decorators that compile and cache the Numba kernels."""

import logging
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from numba import config, njit, typeof, types
from numba.core import codegen, event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import register_jitable

log = logging.getLogger("caffe_lite")

# Kernels allocate nothing, so their slices need no reference counts (_nrt).
# There is no fastmath, because NaN must propagate and IoU must round as it does on the GPU.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

inlined: Any = register_jitable(forceinline=True, **_OPTIONS)
"""The decorator of a function that is compiled into the kernels that call it."""
inlined_reduction: Any = register_jitable(forceinline=True, fastmath={"reassoc"}, **_OPTIONS)
"""Like `inlined`, but additions may be reordered, which LLVM requires to vectorize a sum."""

_SOURCE_PATHS = sorted(
    path for pattern in ("jit.py", "kernels/*.py") for path in Path(__file__).parent.glob(pattern)
)
_SOURCE_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, _SOURCE_PATHS)))


def get_cpu_features() -> str:
    """Return the LLVM features that kernels are compiled for. NUMBA_CPU_NAME=generic has none."""
    if config.CPU_FEATURES is None:
        return str(codegen.get_host_cpu_features())
    return str(config.CPU_FEATURES)


class _BestEffortCache(FunctionCache):
    """Numba's disk cache, except that a failed write, as on a full disk, is not an error."""

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, result)


def kernel(function: Any) -> Any:
    """Decorate `function` to be compiled on first use, cached on disk and run without the GIL."""
    # The name determines the cache files. Numba itself checks only the kernel's own source file,
    # and not those of the functions and constants that it uses.
    function.__qualname__ += f"_{_SOURCE_CHECKSUM:08x}"
    dispatcher = njit(nogil=True, no_cfunc_wrapper=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # Without a writable directory, each process compiles it.
        dispatcher._cache = _BestEffortCache(function)
    return dispatcher


def strided_kernel(*positions: int) -> Callable[[Any], Any]:
    """Return a `kernel` decorator that compiles once for any layout of the `positions` arrays."""

    def decorate(function: Any) -> Any:
        dispatcher = kernel(function)

        def call_kernel(*arguments: Any) -> Any:
            if not dispatcher.overloads:
                _compile_for_any_layout(dispatcher, arguments, positions)
            return dispatcher(*arguments)

        return call_kernel

    return decorate


def _compile_for_any_layout(
    dispatcher: Any, arguments: tuple[Any, ...], positions: tuple[int, ...]
) -> None:
    signature = [typeof(argument) for argument in arguments]
    for position in positions:
        signature[position] = types.Array(signature[position].dtype, signature[position].ndim, "A")
    with global_compiler_lock:
        if not dispatcher.overloads:  # Another thread may have compiled it meanwhile.
            dispatcher.compile(tuple(signature))
            dispatcher.disable_compile()


class _CompilingNotice(event.Listener):
    """A listener that explains the delay once, when the first kernel misses the cache."""

    is_logged = False

    def on_start(self, compile_event: Any) -> None:
        is_backend_kernel = compile_event.data["dispatcher"].__module__.startswith(__package__)
        if is_backend_kernel and not self.is_logged:
            self.is_logged = True
            log.info("Compiling CPU kernels; later runs will reuse them")

    def on_end(self, compile_event: Any) -> None:
        pass


compiling_notice = _CompilingNotice()
event.register("numba:compile", compiling_notice)
