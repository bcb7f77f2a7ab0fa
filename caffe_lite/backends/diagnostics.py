"""The checks behind `caffe-lite doctor`: package versions, and GPU results against the CPU."""

from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata

from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.cuda import open_gpu
from caffe_lite.backends.cuda.ops import CudaOps
from caffe_lite.backends.device import PRECISIONS, NotCapturableError
from caffe_lite.backends.selftest.cases import ALL_CASES, ODD_SIZE, SMALL_SIZE
from caffe_lite.backends.selftest.runner import Case, KernelCheck, get_case_name
from caffe_lite.errors import PrecisionError

MODES = ("eager", "replayed")


@dataclass
class CheckResult:
    """The outcome of one self-test case in one precision and one of `MODES`."""

    precision: str
    mode: str
    has_run: bool = False
    """False if the case cannot be captured, or if graph replay is off."""
    mismatch: str | None = None


@dataclass
class GpuDiagnosis:
    """The outcome of all checks on one GPU."""

    backends: dict[str, CudaOps] = field(default_factory=dict)
    """The GPU in each precision that it supports."""
    precision_errors: list[PrecisionError] = field(default_factory=list)
    """The reasons why the other precisions were not checked."""
    results: dict[str, list[CheckResult]] = field(default_factory=dict)
    """For each case's name, a result per backend and mode."""

    def list_errors(self) -> list[str]:
        """Describe each fast path that is off, and each result that differs from the CPU's."""
        fast_path_errors = [
            f"{name} is off in {precision}: {status.error}"
            for precision, backend in self.backends.items()
            for name, status in backend.fast_paths.items()
            if status.error
        ]
        mismatches = [
            f"{name}, {result.precision}, {result.mode}: {result.mismatch}"
            for name, results in self.results.items()
            for result in results
            if result.mismatch
        ]
        return fast_path_errors + mismatches


def get_package_versions() -> dict[str, str]:
    """Return the versions of the packages that the CPU backend depends on."""
    import cv2  # It is slow to import. Its distribution has several names, so ask the module.

    versions = {name: metadata.version(name) for name in ("numpy", "numba", "protobuf")}
    return versions | {"OpenCV": cv2.__version__}


def diagnose_gpu(device_id: int, precision: str | None = None) -> GpuDiagnosis:
    """Recheck a GPU's fast paths and run every self-test case, in `precision` or else in each.

    Raises:
        NoGpuError: There is no such GPU.
        PrecisionError: The GPU does not support the requested `precision`.
    """
    diagnosis = GpuDiagnosis()
    for candidate in [precision] if precision else PRECISIONS:
        try:
            backend = open_gpu(device_id, candidate, recheck=True)
        except PrecisionError as error:
            if precision:
                raise
            diagnosis.precision_errors.append(error)
        else:
            diagnosis.backends[backend.precision] = backend  # An older GPU runs tf32 as fp32.
    for case in ALL_CASES:
        diagnosis.results[get_case_name(case)] = [
            result for gpu in diagnosis.backends.values() for result in _compare_with_cpu(case, gpu)
        ]
    return diagnosis


def _compare_with_cpu(case: Case, gpu: CudaOps) -> list[CheckResult]:
    eager, replayed = (CheckResult(gpu.precision, mode) for mode in MODES)
    for size in (SMALL_SIZE, ODD_SIZE):
        expected = KernelCheck(case, get_cpu_ops(), size, gpu.precision).run_eagerly()
        for result in [eager, replayed] if gpu.can_capture else [eager]:
            check = KernelCheck(case, gpu, size, gpu.precision)
            with suppress(NotCapturableError):
                mismatch = check.describe_mismatch(expected, replay=result is replayed)
                result.has_run = True
                result.mismatch = result.mismatch or mismatch
    return [eager, replayed]
