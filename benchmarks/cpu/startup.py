"""Measure complete processes: start-up time and peak memory on the CPU, against torchvision.

Requires Linux, torch and torchvision. Exits with 1 if a target is missed.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.paths import VGG16_MODEL_DIRECTORY
from benchmarks.processes import ResourceUsage, make_module_command, measure_process
from benchmarks.results import Row, get_status, report_results

MAX_SECONDS = {"--help": 0.5, "inspect": 0.5, "detection with an empty kernel cache": 30}

_TRAINING_ITERATIONS = 3
_TORCHVISION_PROGRAM = "benchmarks.cpu.startup_torchvision"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--weights", required=True, help="a trained detector")
    parser.add_argument("--imdb", required=True, help="the dataset, as DIRECTORY:SPLIT")
    parser.add_argument(
        "--model", type=Path, default=VGG16_MODEL_DIRECTORY, help="a directory of prototxts"
    )


def run_command(args: argparse.Namespace) -> int:
    """Run the benchmark, and return the exit status."""
    with tempfile.TemporaryDirectory() as scratch:
        return report_results(_measure_all(args.model, args.weights, args.imdb, Path(scratch)))


def _measure_median(command: list[str], round_count: int) -> ResourceUsage:
    usages = [measure_process(command) for _ in range(round_count)]
    return ResourceUsage(*map(statistics.median, zip(*usages)))


def _measure_all(model: Path, weights: str, imdb: str, scratch: Path) -> list[Row]:
    torchvision = make_module_command(_TORCHVISION_PROGRAM, scratch)
    measure_process([*torchvision, "prepare", str(model), weights, imdb])
    caffe_lite = make_module_command("caffe_lite")
    settings = ["--cfg", f"{scratch}/cfg.yml", "--cpu"]
    inspect = [*caffe_lite, "inspect", f"{model}/train.prototxt"]
    detect = [*caffe_lite, "detect", f"{scratch}/image.jpg", "--def", f"{model}/test.prototxt"]
    detect += ["--net", weights, *settings, "--output", f"{scratch}/detections"]
    train = [*caffe_lite, "train", "--solver", f"{model}/solver.prototxt", "--weights", weights]
    train += ["--imdb", imdb, *settings, "--iters", str(_TRAINING_ITERATIONS)]

    usages = [
        _measure_median([*caffe_lite, "--help"], round_count=5),
        _measure_median(inspect, round_count=5),
        measure_process(detect, NUMBA_CACHE_DIR=f"{scratch}/cache"),
    ]
    rows = [
        Row(
            name,
            get_status(usage.wall_seconds < limit),
            f"{usage.wall_seconds:.2f} s",
            f"{limit} s",
        )
        for (name, limit), usage in zip(MAX_SECONDS.items(), usages)
    ]

    measure_process([*train, "--output", f"{scratch}/warm-up"])  # This compiles the kernels.
    detection = _measure_median(detect, round_count=3)
    peer_detection = _measure_median([*torchvision, "detect"], round_count=3)
    training = measure_process([*train, "--output", f"{scratch}/run"])
    peer_training = measure_process([*torchvision, "train", str(_TRAINING_ITERATIONS)])
    for name, template, actual, peer in (
        (
            "start to first detection",
            "{:.2f} s",
            detection.wall_seconds,
            peer_detection.wall_seconds,
        ),
        (
            "peak memory, detection",
            "{:.0f} MB",
            detection.peak_megabytes,
            peer_detection.peak_megabytes,
        ),
        (
            "peak memory, training",
            "{:.0f} MB",
            training.peak_megabytes,
            peer_training.peak_megabytes,
        ),
    ):
        result, target = map(template.format, (actual, peer))
        rows.append(Row(name, get_status(actual < peer), result, target, "against torchvision"))
    return rows
