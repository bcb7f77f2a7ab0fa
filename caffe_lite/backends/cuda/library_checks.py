"""The fast paths: cuBLASLt, cuDNN and graph replay. Each must first agree with the fallback path.

The results are cached on disk for each GPU model, precision and set of library versions.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from caffe_lite.backends.cuda import libraries
from caffe_lite.backends.cuda.cublaslt import CublasLt
from caffe_lite.backends.cuda.cudnn import Cudnn
from caffe_lite.backends.cuda.ops import CudaOps
from caffe_lite.backends.device import NotCapturableError
from caffe_lite.backends.selftest import cases
from caffe_lite.backends.selftest.runner import KernelCheck, get_case_name
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.writing import write_file

GRAPH_REPLAY = "graph replay"
_OPS_ATTRIBUTES = {"cuBLASLt": "cublaslt", "cuDNN": "cudnn", GRAPH_REPLAY: "can_capture"}
"""The attribute of `CudaOps` that enables each fast path, unless it is None."""
_CASES = {
    "cuBLASLt": [cases.prepare_gemm],
    "cuDNN": [cases.prepare_convolutions],
    GRAPH_REPLAY: [cases.prepare_gemm, cases.prepare_convolutions, cases.prepare_proposals],
}

_ErrorsByName = dict[str, str | None]


class FastPathStatus(NamedTuple):
    """Whether a fast path is enabled."""

    version: str = ""
    error: str | None = None
    """The reason why it is disabled, or None if it is enabled."""


def get_library_versions(ops: CudaOps) -> dict[str, str]:
    """Return the versions of CuPy, the CUDA driver and the CUDA runtime."""
    runtime = ops.xp.cuda.runtime
    numbers = {"CUDA driver": runtime.driverGetVersion(), "CUDA": runtime.runtimeGetVersion()}
    versions = {name: f"{number // 1000}.{number % 1000 // 10}" for name, number in numbers.items()}
    return {"CuPy": ops.xp.__version__} | versions


def enable_fast_paths(ops: CudaOps, recheck: bool = False) -> dict[str, FastPathStatus]:
    """Enable each fast path that loads and passes its check, and return the status of all.

    With `recheck`, cached results are ignored.
    """
    loaders: dict[str, Callable[[], CublasLt | Cudnn]] = {
        "cuBLASLt": lambda: CublasLt(libraries.load_cublaslt(), ops),
        "cuDNN": lambda: Cudnn(libraries.load_cudnn(), ops),
    }
    statuses = {name: FastPathStatus() for name in _OPS_ATTRIBUTES}
    loaded_paths: dict[str, object] = {}
    for name, load_library in loaders.items():
        try:
            library = load_library()
        except Exception as error:  # A missing or mismatched library raises almost any type.
            reason = libraries.summarize_error(error)
            message = f"the library does not load ({reason}); {libraries.INSTALL_HINT}"
            statuses[name] = FastPathStatus(error=message)
        else:
            loaded_paths[name] = library
            statuses[name] = FastPathStatus(library.version)
    loaded_paths[GRAPH_REPLAY] = True

    cache_path = _get_cache_path(ops, statuses)
    errors = None if recheck else _read_cached_errors(cache_path, loaded_paths)
    if errors is None:
        errors = _check_fast_paths(ops, loaded_paths)
        # An allocation failure on a full GPU says nothing about the next start.
        if "alloc" not in str(errors).lower():
            with suppress(CaffeError):  # Without a writable cache, every start checks again.
                write_file(cache_path, json.dumps(errors))
    for name, fast_path in loaded_paths.items():
        statuses[name] = statuses[name]._replace(error=errors[name])
        setattr(ops, _OPS_ATTRIBUTES[name], None if errors[name] else fast_path)
    return statuses


def _get_cache_path(ops: CudaOps, statuses: dict[str, FastPathStatus]) -> Path:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    cache_key = (sources, ops.device_name, ops.precision, get_library_versions(ops), statuses)
    digest = hashlib.sha256(repr(cache_key).encode()).hexdigest()[:16]
    cache_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache_directory, "caffe_lite", f"fast_paths_{digest}.json")


def _read_cached_errors(path: Path, names: Iterable[str]) -> _ErrorsByName | None:
    try:
        errors = json.loads(path.read_bytes())
        return {name: errors[name] for name in names}
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _check_fast_paths(ops: CudaOps, loaded_paths: dict[str, object]) -> _ErrorsByName:
    """Check each fast path in turn, with the earlier ones that passed left enabled."""
    for attribute in _OPS_ATTRIBUTES.values():
        setattr(ops, attribute, None)
    make_check = partial(KernelCheck, ops=ops, size=cases.SMALL_SIZE, precision=ops.precision)
    expected = {case: make_check(case).run_eagerly() for case in _CASES[GRAPH_REPLAY]}
    errors: _ErrorsByName = dict.fromkeys(loaded_paths)
    for name, fast_path in loaded_paths.items():
        setattr(ops, _OPS_ATTRIBUTES[name], fast_path)
        for case in _CASES[name]:
            try:
                mismatch = make_check(case).describe_mismatch(
                    expected[case], replay=name == GRAPH_REPLAY
                )
            except NotCapturableError:  # Without cuBLASLt, CuPy's GEMM cannot be captured.
                continue
            if mismatch:
                errors[name] = (
                    f"the {get_case_name(case)} check failed ({mismatch}); "
                    "`caffe-lite doctor` checks again"
                )
                setattr(ops, _OPS_ATTRIBUTES[name], None)
                break
    return errors
