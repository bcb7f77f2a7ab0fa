import subprocess
import sys

import pytest

from benchmarks.processes import ChildProcess, make_environment, make_module_command


@pytest.fixture
def start_python(tmp_path):
    """Return a function that runs Python source in a ChildProcess, which the test need not stop."""
    processes = []

    def start_process(source):
        log_path = tmp_path / f"{len(processes)}.log"
        processes.append(ChildProcess([sys.executable, "-c", source], log_path))
        return processes[-1]

    yield start_process
    for process in processes:
        process.terminate_group()


@pytest.fixture
def run_benchmark(tmp_path):
    """Return a function that runs `python -m benchmarks` in `tmp_path`, on one thread."""

    def run_process(*arguments):
        command = make_module_command("benchmarks", *arguments)
        environment = make_environment(OMP_NUM_THREADS="1")
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run_process
