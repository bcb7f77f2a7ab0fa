"""Child processes: their command lines, their resource usage, and their deadlines."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.paths import REPOSITORY_ROOT

_EXIT_TIMEOUT_SECONDS = 3


def make_module_command(module: str, *arguments: object) -> list[str]:
    """Return the command line that runs `module` in this Python."""
    return [sys.executable, "-m", module, *map(str, arguments)]


def make_environment(**overrides: str) -> dict[str, str]:
    """Return an environment in which a child imports this clone, whatever is installed."""
    python_path = filter(None, [str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(python_path)} | overrides


def run_caffe_lite(*arguments: object) -> str:
    """Run a caffe-lite command, and return its standard output."""
    command = make_module_command("caffe_lite", *arguments)
    return subprocess.check_output(command, env=make_environment(), text=True)


def get_children_cpu_seconds() -> float:
    """Return the user and system time of all children that have exited."""
    times = os.times()
    return times.children_user + times.children_system


class ResourceUsage(NamedTuple):
    """The cost of one process."""

    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


def measure_process(command: Sequence[str], **environment: str) -> ResourceUsage:
    """Run `command` on Linux, discarding its output, and return its cost.

    A child's peak memory starts at its parent's, so the caller must not import large libraries.

    Raises:
        CalledProcessError: The command has failed.
    """
    start_time = time.perf_counter()
    child = subprocess.Popen(
        command, stdout=subprocess.DEVNULL, env=make_environment(**environment)
    )
    _, wait_status, usage = os.wait4(child.pid, 0)
    wall_seconds = time.perf_counter() - start_time
    child.returncode = os.waitstatus_to_exitcode(wait_status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return ResourceUsage(
        wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    )


class ChildProcess:
    """A background process, in its own process group, whose output goes to a log file."""

    def __init__(self, command: Sequence[object], log_path: Path) -> None:
        self.log_path = log_path
        with log_path.open("wb") as log_file:
            self._process = subprocess.Popen(
                [str(argument) for argument in command],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=log_file,
                stderr=subprocess.STDOUT,
                cwd=REPOSITORY_ROOT,
                env=make_environment(PYTHONUNBUFFERED="1"),
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        """Whether the process has not exited yet."""
        return self._process.poll() is None

    def read_log(self) -> str:
        """Return the output so far."""
        return self.log_path.read_text(errors="replace")

    def send_start_signal(self) -> None:
        """Release the child from `wait_for_start_signal`."""
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(b"\n")

    def wait_until(self, deadline: float, success_statuses: Collection[int] = (0,)) -> str | None:
        """Wait for the exit, or terminate the process at `deadline`, a `time.monotonic` value.

        Returns:
            A description of the failure, or None on success.
        """
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self.terminate_group()
            return f"timed out; see {self.log_path.name}"
        if status in success_statuses:
            return None
        return f"exit status {status}; see {self.log_path.name}"

    def terminate_group(self) -> None:
        """Send SIGTERM, so that the child can stop its own children, and then SIGKILL."""
        for signal_number in (signal.SIGTERM, signal.SIGKILL):
            if self.is_running:
                os.killpg(self._process.pid, signal_number)
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_EXIT_TIMEOUT_SECONDS)


class ProcessSupervisor(ExitStack):
    """A context that starts children and terminates them on exit, including on SIGTERM."""

    def __init__(self, log_directory: Path) -> None:
        super().__init__()
        log_directory.mkdir(parents=True, exist_ok=True)
        self._log_directory = log_directory
        signal.signal(signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number))

    def get_path(self, name: str, suffix: str) -> Path:
        """Return the path of a file of the child `name` in the log directory."""
        return self._log_directory / (name.replace(" ", "-") + suffix)

    def start_child(self, name: str, command: Sequence[object]) -> ChildProcess:
        """Start `command`, with a log file that is named after `name`."""
        child = ChildProcess(command, self.get_path(name, ".log"))
        self.callback(child.terminate_group)
        return child


def wait_for_start_signal() -> None:
    """Block until the parent calls `send_start_signal`, or exit if the parent has exited."""
    if not sys.stdin.readline():
        sys.exit("the parent process has exited")
