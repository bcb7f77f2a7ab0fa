"""The `caffe-lite doctor` command."""

import argparse
import platform

from caffe_lite import __version__
from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.cuda.library_checks import FastPathStatus, get_library_versions
from caffe_lite.backends.diagnostics import (
    MODES,
    CheckResult,
    GpuDiagnosis,
    diagnose_gpu,
    get_package_versions,
)
from caffe_lite.cli.devices import add_device_options
from caffe_lite.errors import CaffeError, NoGpuError
from caffe_lite.inspection.text_table import format_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's options to `parser`."""
    add_device_options(parser, default_precision=None)


def run_command(args: argparse.Namespace) -> int:
    """Print the report, and return 1 if a GPU check has failed."""
    print(f"caffe_lite {__version__}, Python {platform.python_version()}, {platform.platform()}")
    print(_format_versions(get_package_versions()))
    print(get_cpu_ops().name)
    if args.cpu:
        return 0
    try:
        diagnosis = diagnose_gpu(args.gpu or 0, args.precision)
    except NoGpuError as error:
        if args.gpu is not None:
            raise CaffeError(f"--gpu {args.gpu}: {error}") from None
        print(f"No GPU to check: {error}")
        return 0
    _print_backends(diagnosis)
    print(f"\n{_format_results(diagnosis)}\n- is never replayed.\n")
    errors = diagnosis.list_errors()
    print("\n".join(errors) or "Everything agrees with the CPU.")
    return 1 if errors else 0


def _print_backends(diagnosis: GpuDiagnosis) -> None:
    backends = list(diagnosis.backends.values())
    for backend in backends:
        fast_paths = (_format_fast_path(*entry) for entry in backend.fast_paths.items())
        print(f"{backend.name}: {'; '.join(fast_paths)}")
    for error in diagnosis.precision_errors:
        print(f"Not checked: {error}")
    print(_format_versions(get_library_versions(backends[0])))


def _format_versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _format_fast_path(name: str, status: FastPathStatus) -> str:
    return f"{name} OFF" if status.error else f"{name} {status.version or 'on'}"


def _format_results(diagnosis: GpuDiagnosis) -> str:
    headers = [f"{precision} {mode}" for precision in diagnosis.backends for mode in MODES]
    rows = [[name, *map(_format_result, results)] for name, results in diagnosis.results.items()]
    return format_table(["against the CPU", *headers], rows)


def _format_result(result: CheckResult) -> str:
    if result.mismatch:
        return "WRONG"
    return "ok" if result.has_run else "-"
