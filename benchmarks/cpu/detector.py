"""Time a detector on the CPU against torchvision, ONNX Runtime, OpenVINO and OpenCV.

All frameworks get the same weights and images in float32, and alternate image by image in one
process. Requires torch, torchvision, onnxruntime and openvino. Exits with 1 if a target is missed.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.paths import VGG16_MODEL_DIRECTORY
from benchmarks.results import Row, get_status, print_progress, report_results
from benchmarks.runners.base import DetectionRunner, Model, TrainingRunner
from benchmarks.runners.engines import ENGINE_LOADERS, export_dense_subgraphs, load_subgraphs
from benchmarks.runners.native import NativeDetection, NativeTraining
from benchmarks.runners.torchvision_runners import TorchvisionDetection, TorchvisionTraining
from caffe_lite.backends import get_cpu_ops
from caffe_lite.datasets.dataset import Dataset
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.export import trained_net
from caffe_lite.imaging.codecs import read_image

# The required speedups over the fastest other framework.
VGG16_TARGETS = {"detect": 2.0, "train": 3.0}
DEFAULT_TARGETS = {"detect": 1.0, "train": 1.5}

_WARM_UP_ROUNDS = 2
_IDLE_SECONDS = 0.3
"""The time for the previous framework's threads to stop spinning."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("--weights", required=True, help="a trained detector")
    parser.add_argument("--imdb", required=True, help="the dataset, as DIRECTORY:SPLIT")
    parser.add_argument("--model", default=VGG16_MODEL_DIRECTORY, help="a directory of prototxts")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--only", choices=["detect", "train"])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE")


def run_command(args: argparse.Namespace) -> int:
    """Run the benchmark, and return the exit status."""
    model = Model(args.model, args.weights, args.set)
    dataset = open_imdb(args.imdb, "data")
    is_vgg16 = any(layer.name == "conv5_3" for layer in model.weights.layers)
    targets = VGG16_TARGETS if is_vgg16 else DEFAULT_TARGETS
    print(f"{get_cpu_ops().name}; torch {torch.__version__} with {torch.get_num_threads()} threads")
    rows = []
    for task, measure_task in (("detect", _time_detection), ("train", _time_training)):
        if args.only in (None, task):
            seconds = measure_task(model, dataset, args.rounds)
            rows.append(print_progress(_make_row(task, seconds, targets[task])))
    return report_results(rows)


def _make_row(task: str, seconds: dict[str, float], target: float) -> Row:
    peer_seconds = {name: value for name, value in seconds.items() if name != "caffe_lite"}
    speedup = min(peer_seconds.values()) / seconds["caffe_lite"]
    result = f"{seconds['caffe_lite']:.3f} s per image, {speedup:.2f}x"
    note = ", ".join(f"{name} {value:.3f} s" for name, value in peer_seconds.items())
    return Row(task, get_status(speedup >= target), result, f"{target:g}x", note)


def _measure_medians(steps: dict[str, Callable[[], Any]], round_count: int) -> dict[str, float]:
    """Run each framework's step once per round, and return its median seconds."""
    samples: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(_WARM_UP_ROUNDS + round_count):
        for name, step in steps.items():
            time.sleep(_IDLE_SECONDS)
            start_time = time.perf_counter()
            step()
            samples[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(times[_WARM_UP_ROUNDS:]) for name, times in samples.items()}


def _time_detection(model: Model, dataset: Dataset, round_count: int) -> dict[str, float]:
    """Return the seconds from a decoded image to final boxes."""
    examples = dataset.examples[: _WARM_UP_ROUNDS + round_count]
    images = [read_image(example.image_path) for example in examples]
    native = NativeDetection(model, get_cpu_ops())
    runners: dict[str, DetectionRunner] = {
        "caffe_lite": native,
        "torchvision": TorchvisionDetection(model),
    }
    roi_counts: dict[str, list[int]] = {name: [] for name in runners}
    steps = {
        name: _make_detection_step(runner, images, roi_counts[name])
        for name, runner in runners.items()
    }
    net = trained_net(model.test_net_path, model.weights, model.cfg)
    subgraphs = export_dense_subgraphs(net, images[0])
    for engine in ENGINE_LOADERS:
        steps[engine] = load_subgraphs(engine, subgraphs, torch.get_num_threads())
    seconds = _measure_medians(steps, round_count)
    min_counts = ", ".join(f"{name} {min(counts)}" for name, counts in roi_counts.items())
    print(f"Input shape {native.detector.net.blobs['data'].shape}; fewest RoIs: {min_counts}")
    return seconds


def _make_detection_step(
    runner: DetectionRunner, images: list[np.ndarray], roi_counts: list[int]
) -> Callable[[], Any]:
    image_cycle = itertools.cycle(images)

    def detect_next_image() -> None:
        runner.count_detections(next(image_cycle))
        roi_counts.append(runner.get_roi_count())

    return detect_next_image


def _time_training(model: Model, dataset: Dataset, round_count: int) -> dict[str, float]:
    """Return the seconds per image from JPEG files to updated weights."""
    examples = [
        example
        for example in dataset.examples
        if example.objects and not example.objects.difficult.all()
    ]
    runners: dict[str, TrainingRunner] = {
        "caffe_lite": NativeTraining(model, dataset, get_cpu_ops()),
        "torchvision": TorchvisionTraining(model, dataset.classes),
    }
    steps: dict[str, Callable[[], Any]] = {}
    for name, runner in runners.items():
        runner.set_examples(examples)
        steps[name] = partial(runner.run_iterations, 1)
    seconds = _measure_medians(steps, round_count)
    return {name: value / model.iter_size for name, value in seconds.items()}
