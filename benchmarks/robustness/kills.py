"""Kill a training run at random times, resume it, and compare it with an uninterrupted run.

Each attempt is a fork that runs `train --resume`, so the kills hit the command's own work and not
Python's start-up. A snapshot is written every second iteration, so many kills interrupt one.
Requires Linux or macOS. Exits with 1 if the final weights differ.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.paths import TINY_MODEL_DIRECTORY
from caffe_lite.cli.main import main as run_cli
from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.proto.weights import read_weights

_CALIBRATION_ITERATIONS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--kills", type=int, default=200)


def run_command(args: argparse.Namespace) -> int:
    """Run the benchmark, and return the exit status."""
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        killed_run = Path(scratch, "killed")
        reference_run = Path(scratch, "reference")
        write_shapes_dataset(data, train_count=12, test_count=1)
        _run_training(data, Path(scratch, "warm-up"), _CALIBRATION_ITERATIONS)
        start_time = time.monotonic()
        _run_training(data, Path(scratch, "calibration"), _CALIBRATION_ITERATIONS)
        max_delay = 2 * (time.monotonic() - start_time)

        activities = Counter[str]()
        last_iteration = 0
        for seed in range(args.kills):
            activities[
                _kill_training(data, killed_run, random.Random(seed).uniform(0, max_delay))
            ] += 1
            last_iteration = _verify_and_prune_snapshots(killed_run)

        end = last_iteration + 3
        if _run_training(data, killed_run, end) or _run_training(data, reference_run, end, end):
            return 1
        are_identical = _read_snapshot(killed_run, end) == _read_snapshot(reference_run, end)
    counts = ", ".join(f"{count} {activity}" for activity, count in activities.items())
    print(f"{args.kills} kills in {end} iterations: {counts}")
    relation = "are identical to" if are_identical else "DIFFER from"
    print(f"The weights {relation} those of the uninterrupted run")
    return 0 if are_identical else 1


def _run_training(data: Path, output: Path, end_iteration: int, snapshot_interval: int = 2) -> int:
    arguments: list[object] = ["train", "--solver", TINY_MODEL_DIRECTORY / "solver.prototxt"]
    arguments += ["--cfg", TINY_MODEL_DIRECTORY / "cfg.yml", "--imdb", f"{data}:trainval", "--cpu"]
    arguments += ["--output", output, "--iters", end_iteration]
    arguments += ["--set", "TRAIN.SNAPSHOT_ITERS", snapshot_interval, "TRAIN.SCALES", "[96, 128]"]
    if any(output.glob("*.solverstate")):
        arguments.append("--resume")
    with open(os.devnull, "w") as null_file, redirect_stdout(null_file):
        return run_cli(list(map(str, arguments)))


def _kill_training(data: Path, output: Path, delay: float) -> str:
    """Start or resume training, kill it after `delay` seconds, and describe what it was doing."""
    earlier_partial_files = set(output.glob(".*.partial"))
    pid = os.fork()
    if pid == 0:
        os._exit(_run_training(data, output, end_iteration=10**6))
    time.sleep(delay)
    os.kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    if status != -signal.SIGKILL:
        sys.exit(f"the run exited with status {status} before it was killed")
    partial_files = set(output.glob(".*.partial")) - earlier_partial_files
    return f"while writing a {partial_files.pop().suffixes[-2]}" if partial_files else "elsewhere"


def _verify_and_prune_snapshots(output: Path) -> int:
    """Read every snapshot file, delete all pairs but the latest, and return its iteration."""
    checkpoints = [Checkpoint.read(path) for path in output.glob("*.solverstate")]
    checkpoints.sort(key=lambda checkpoint: checkpoint.state.iter)
    referenced_weights = {output / checkpoint.state.learned_net for checkpoint in checkpoints}
    for path in referenced_weights | set(output.glob("*.caffemodel")):
        read_weights(path)
    for checkpoint in checkpoints[:-1]:
        checkpoint.path.unlink()
        (output / checkpoint.state.learned_net).unlink()
    return checkpoints[-1].state.iter if checkpoints else 0


def _read_snapshot(output: Path, iteration: int) -> bytes:
    return next(output.glob(f"*_iter_{iteration}.caffemodel")).read_bytes()
