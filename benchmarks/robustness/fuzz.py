"""Feed corrupted inputs to every reader, and report each outcome that is not a clear error.

The targets are in tests/support/fuzzing. Each runs in a separate process, so that a crash or a hang
is reported too. The first input that triggers each failure is saved in --output.
"""

import argparse
import ctypes
import faulthandler
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import caffe_lite
from benchmarks.paths import import_test_support
from benchmarks.processes import get_children_cpu_seconds
from caffe_lite.runtime import defaults

TARGETS = import_test_support("fuzzing.targets").TARGETS

_DEFAULT_TIMEOUT_SECONDS = 2
_TIMEOUT_SECONDS = {"kernels": 120, "solvers": 120}
"""The CPU time per input for the targets that may have to compile kernels."""
_MAX_ADDRESS_SPACE = 6 << 30


class _Progress(ctypes.Structure):
    """Counters in shared memory, which survive the crash of a worker."""

    _fields_ = (
        ("next_seed", ctypes.c_int64),
        ("accepted_count", ctypes.c_int64),
        ("failure_count", ctypes.c_int64),
    )


class _Campaign:
    """A range of seeds for one target."""

    def __init__(
        self, name: str, seeds: range, scratch: Path, output_directory: Path, *, is_emulated: bool
    ) -> None:
        self._name = name
        self._seeds = seeds
        self._input_directory = scratch / "files"
        self._stderr_path = scratch / "stderr.txt"
        self._output_directory = output_directory
        self._is_emulated = is_emulated
        self._context = multiprocessing.get_context("fork")
        self._progress = self._context.RawValue(_Progress, seeds.start, 0, 0)

    def run_inputs(self) -> int:
        """Run all seeds, with a new worker after each crash. Return the number of failures."""
        progress = self._progress
        start_seconds = get_children_cpu_seconds()
        while progress.next_seed < self._seeds.stop:
            worker = self._context.Process(target=self._run_worker)
            worker.start()
            worker.join()
            if worker.exitcode:
                stderr = self._stderr_path.read_text()
                self._save_failure(f"exit status {worker.exitcode}\n{stderr}"[:900])
                progress.failure_count += 1
                progress.next_seed += 1
        print(
            f"{self._name}: {len(self._seeds):,} inputs, {progress.accepted_count:,} accepted, "
            f"{progress.failure_count} failures, {get_children_cpu_seconds() - start_seconds:.0f} s"
        )
        return int(progress.failure_count)

    def _run_worker(self) -> None:
        self._set_up_worker()
        progress = self._progress
        target = TARGETS[self._name].create(self._input_directory)
        timeout = _TIMEOUT_SECONDS.get(self._name, _DEFAULT_TIMEOUT_SECONDS)
        reported_origins = set()
        while progress.next_seed < self._seeds.stop:
            signal.setitimer(signal.ITIMER_VIRTUAL, timeout)
            try:
                progress.accepted_count += target.run_input(progress.next_seed)
            except Exception as error:
                progress.failure_count += 1
                origin = _describe_origin(error)
                if origin not in reported_origins:
                    reported_origins.add(origin)
                    self._save_failure(f"{origin}: {error!s:.200}")
            progress.next_seed += 1

    def _set_up_worker(self) -> None:
        logging.disable()
        os.dup2(os.open(self._stderr_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
        faulthandler.enable()
        faulthandler.register(signal.SIGVTALRM, chain=True)
        if self._is_emulated:
            ops = import_test_support("emulation").open_emulated("fp32")
            mock.patch.object(defaults, "get_gpu_ops", lambda *_: ops).start()
            caffe_lite.set_mode_gpu()
        else:  # AddressSanitizer, under which the emulation runs, reserves far more than this.
            resource.setrlimit(resource.RLIMIT_AS, (_MAX_ADDRESS_SPACE, _MAX_ADDRESS_SPACE))
        self._input_directory.mkdir(exist_ok=True)
        os.chdir(self._input_directory)

    def _save_failure(self, description: str) -> None:
        name = f"{self._name}-{self._progress.next_seed}"
        shutil.copytree(self._input_directory, self._output_directory / name, dirs_exist_ok=True)
        print(f"  {name}: {description}", flush=True)


def _describe_origin(error: Exception) -> str:
    """Return the error's type and the innermost line of this project in its traceback."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = [frame for frame in frames if "site-packages" not in frame.filename][-1]
    return f"{frame.filename}:{frame.lineno}: {type(error).__name__}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--inputs", type=int, default=100_000, help="for all targets together")
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first seed")
    parser.add_argument(
        "--emulated", action="store_true", help="use the CUDA emulation, under AddressSanitizer"
    )
    parser.add_argument("--output", type=Path, default="output/fuzz")


def run_command(args: argparse.Namespace) -> int:
    """Fuzz each target in proportion to its weight, and return 1 if any input has failed."""
    if args.emulated and "EMULATOR_FLAGS" not in os.environ:
        # The sanitizer's library must be preloaded, which takes a new process image.
        environment = import_test_support("emulation").get_sanitizer_environment()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
    weights = {name: TARGETS[name].weight for name in args.targets or TARGETS}
    failure_count = 0
    for name, weight in weights.items():
        input_count = round(args.inputs * weight / sum(weights.values()))
        seeds = range(args.first, args.first + input_count)
        with tempfile.TemporaryDirectory() as scratch:
            campaign = _Campaign(
                name, seeds, Path(scratch), args.output.resolve(), is_emulated=args.emulated
            )
            failure_count += campaign.run_inputs()
    return int(failure_count > 0)
