"""Check GPU 0 completely in under 8 minutes, using nothing outside the clone.

While the benchmark starts up, this runs `doctor`, the GPU tests, compute-sanitizer and the demo in
each precision, all in parallel. The benchmark then runs alone. Exits with 1 on a failure or a
missed target.
"""

import argparse
import importlib.util
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu import benchmark
from benchmarks.processes import ChildProcess, ProcessSupervisor, make_module_command
from benchmarks.results import (
    FAILED,
    NOT_JUDGED,
    PASSED,
    SKIPPED,
    TABLE_JSON,
    Row,
    get_status,
    read_results,
    report_results,
)

MIN_MEAN_AP = 0.9
"""Without a minimum, precisions that had all learned nothing would agree."""
MEAN_AP_TOLERANCE = 0.02

_CHECKS_TIME_FRACTION = 0.4
_BENCHMARK_TIME_FRACTION = 0.98
"""The benchmark's own time limit is earlier, so that it can still report partial results."""
_PYTEST_NO_TESTS_STATUS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    benchmark.add_arguments(parser)


def run_command(args: argparse.Namespace) -> int:
    """Run the checks and the benchmark, and return the exit status."""
    benchmark.normalize_arguments(args)
    start_time = time.monotonic()
    benchmark_directory = args.output / "benchmark"
    (benchmark_directory / TABLE_JSON).unlink(missing_ok=True)
    rows = []
    with tempfile.TemporaryDirectory() as scratch, ProcessSupervisor(args.output) as supervisor:
        command = _make_benchmark_command(args, benchmark_directory)
        benchmark_process = supervisor.start_child("benchmark", command)
        deadline = start_time + _CHECKS_TIME_FRACTION * args.seconds
        for row in _run_checks(args, supervisor, Path(scratch), deadline):
            print(f"{time.monotonic() - start_time:3.0f} s  {row.check}: {row.status}", flush=True)
            rows.append(row)
        benchmark_process.send_start_signal()
        error = benchmark_process.wait_until(start_time + args.seconds)

    if (benchmark_directory / TABLE_JSON).exists():
        rows += read_results(benchmark_directory)
    else:
        rows.append(Row("benchmark", FAILED, note=error or "no table was written"))
    print(f"{time.monotonic() - start_time:3.0f} s  done; the logs are in {args.output}\n")
    return report_results(rows, args.output)


def _make_benchmark_command(args: argparse.Namespace, output_directory: Path) -> list[str]:
    options = [
        "--wait",
        "--output",
        output_directory,
        "--models",
        args.models,
        "--nets",
        *args.nets,
    ]
    options += ["--precisions", *args.precisions, "--tuned-sizes", args.tuned_sizes]
    options += ["--seconds", _BENCHMARK_TIME_FRACTION * args.seconds]
    if args.weights:
        options += ["--weights", *args.weights]
    if args.dry_run:
        options.append("--dry-run")
    return make_module_command("benchmarks", "gpu", *options)


def _run_checks(
    args: argparse.Namespace, supervisor: ProcessSupervisor, scratch: Path, deadline: float
) -> Iterator[Row]:
    device_options = ["--cpu"] if args.dry_run else ["--gpu", "0"]
    doctor_command = make_module_command("caffe_lite", "doctor", *device_options)
    doctor = supervisor.start_child("doctor", doctor_command)
    tests = supervisor.start_child("tests", _make_pytest_command(scratch, is_dry_run=args.dry_run))
    sanitizer = None
    if sanitizer_command := _make_sanitizer_command(is_dry_run=args.dry_run):
        sanitizer = supervisor.start_child("sanitizer", sanitizer_command + doctor_command)
    demo_command = make_module_command("caffe_lite", "demo", *device_options)
    if args.dry_run:
        demo_command += ["--iters", "20"]
    demos = {}
    for precision in dict.fromkeys(["fp32", *args.precisions]):
        command = [*demo_command, "--precision", precision, "--output", scratch / precision]
        demos[precision] = supervisor.start_child(f"demo {precision}", command)

    error = doctor.wait_until(deadline)
    yield Row("doctor", FAILED, note=error) if error else Row("doctor", PASSED)
    yield _make_tests_row(tests, deadline, is_dry_run=args.dry_run)
    yield _make_sanitizer_row(sanitizer, deadline, is_dry_run=args.dry_run)
    yield from make_demo_rows(demos, deadline, is_dry_run=args.dry_run)


def _make_pytest_command(scratch: Path, *, is_dry_run: bool) -> list[str]:
    command = make_module_command("pytest", "-q", "-m", "gpu", "--basetemp", scratch / "tests")
    if is_dry_run:
        return [*command, "--collect-only", "tests/backends/cuda"]
    return [*command, "-n", "4"] if importlib.util.find_spec("xdist") else command


def _make_tests_row(process: ChildProcess, deadline: float, *, is_dry_run: bool) -> Row:
    error = process.wait_until(deadline, (0, _PYTEST_NO_TESTS_STATUS) if is_dry_run else (0,))
    summary = process.read_log().strip().rpartition("\n")[2]
    result = ", ".join(re.findall(r"\d+ (?:failed|passed|skipped|errors?)", summary))
    if error:
        return Row("GPU tests", FAILED, result, note=error)
    if is_dry_run:
        return Row("GPU tests", NOT_JUDGED, note="collected, not run")
    return Row("GPU tests", PASSED if "passed" in result else SKIPPED, result)


def _make_sanitizer_command(*, is_dry_run: bool) -> list[str] | None:
    """Return the prefix that runs a command under compute-sanitizer, if that is installed."""
    toolkits = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"
    directories = os.get_exec_path() + [
        f"{toolkit}/{name}"
        for toolkit in toolkits
        if toolkit
        for name in ("bin", "compute-sanitizer")
    ]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(directories))
    if program is None:
        return None
    command = [program, "--error-exitcode", "1", "--launch-timeout", "120"]
    command += ["--report-api-errors", "no"]  # The libraries probe with calls that fail.
    return [*command, "--require-cuda-init", "no"] if is_dry_run else command


def _make_sanitizer_row(process: ChildProcess | None, deadline: float, *, is_dry_run: bool) -> Row:
    check = "compute-sanitizer"
    if process is None:
        return Row(check, SKIPPED, note="not found")
    if error := process.wait_until(deadline):
        return Row(check, FAILED, note=error)
    # It can exit with 0 without having checked anything.
    is_clean = "ERROR SUMMARY: 0 errors" in process.read_log()
    result = "0 errors" if is_clean else "no clean report"
    return Row(check, get_status(is_clean, is_dry_run=is_dry_run), result)


def make_demo_rows(
    demos: dict[str, ChildProcess], deadline: float, *, is_dry_run: bool
) -> Iterator[Row]:
    """Judge each precision's demo. fp32 must be first, as the others are compared with it."""
    fp32_mean_ap = None
    for precision, process in demos.items():
        check = f"demo {precision}"
        error = process.wait_until(deadline)
        match = re.search(r"Mean AP = ([\d.]+)", process.read_log())
        if error or not match:
            yield Row(check, FAILED, note=error or f"no mean AP in {process.log_path.name}")
            continue
        mean_ap = float(match[1])
        result = f"mAP {mean_ap:.4f}"
        if precision == "fp32":
            fp32_mean_ap = mean_ap
            status = get_status(mean_ap > MIN_MEAN_AP, is_dry_run=is_dry_run)
            yield Row(check, status, result, f"> {MIN_MEAN_AP}")
        elif fp32_mean_ap is None:
            yield Row(check, SKIPPED, result, note="no fp32 result to compare with")
        else:
            is_close = abs(mean_ap - fp32_mean_ap) <= MEAN_AP_TOLERANCE
            status = get_status(is_close, is_dry_run=is_dry_run)
            yield Row(check, status, result, f"fp32 +-{MEAN_AP_TOLERANCE}")
