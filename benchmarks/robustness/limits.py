"""Give the commands files that exceed each limit, with 2 GB of address space.

Each file must be rejected with the expected message, within 2 s of CPU time including start-up.
"""

import argparse
import re
import resource
import subprocess
import tempfile
from pathlib import Path

from benchmarks.paths import import_test_support
from benchmarks.processes import get_children_cpu_seconds, make_environment, make_module_command
from benchmarks.results import FAILED, PASSED, get_status

CASES = import_test_support("malformed_files").CASES

MAX_CPU_SECONDS = 2
MAX_ADDRESS_SPACE = 2 * 10**9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))


def run_command(args: argparse.Namespace) -> int:
    """Print the time and status of each case, and return 1 unless all have passed."""
    statuses = [_run_case(name) for name in args.cases or CASES]
    return int(any(status != PASSED for status in statuses))


def _limit_resources() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE, MAX_ADDRESS_SPACE))
    resource.setrlimit(resource.RLIMIT_CPU, (10 * MAX_CPU_SECONDS, 10 * MAX_CPU_SECONDS))


def _run_case(name: str) -> str:
    with tempfile.TemporaryDirectory() as directory:
        arguments, expected_pattern = CASES[name](Path(directory))
        start_seconds = get_children_cpu_seconds()
        result = subprocess.run(
            make_module_command("caffe_lite", *arguments),
            capture_output=True,
            text=True,
            env=make_environment(),
            preexec_fn=_limit_resources,
        )
        seconds = get_children_cpu_seconds() - start_seconds
    output = result.stdout + result.stderr
    is_rejected = result.returncode == 1 and re.search(expected_pattern, output)
    status = FAILED
    if is_rejected and "Traceback" not in output:
        status = get_status(seconds < MAX_CPU_SECONDS)
    print(f"{name:34} {seconds:4.1f} s  {status}", flush=True)
    if status == FAILED:
        print(output[-600:])
    return status
