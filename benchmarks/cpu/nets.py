"""Time any net's `Net.forward` on the CPU against ONNX Runtime, OpenVINO and OpenCV.

The input is a resized photograph. Requires onnxruntime and openvino.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import cv2
import numpy as np

from benchmarks.paths import SAMPLE_IMAGE_PATH
from benchmarks.runners.engines import ENGINE_LOADERS, serialize_with_static_shapes
from caffe_lite import TEST, Net
from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.cpu.ops import CpuOps
from caffe_lite.backends.device import Shape
from caffe_lite.export import to_onnx
from caffe_lite.imaging.codecs import read_image


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("prototxt")
    parser.add_argument("weights")
    parser.add_argument(
        "--shape", nargs="+", type=_parse_shape, metavar="N,C,H,W", help="default: the net's own"
    )


def run_command(args: argparse.Namespace) -> int:
    """Print the times and the speedup over the fastest engine, for each shape."""
    ops = cast(CpuOps, get_cpu_ops())
    net = Net(args.prototxt, TEST, weights=args.weights, device=ops)
    for shape in args.shape or [tuple(net.blobs[net.inputs[0]].shape)]:
        inputs: dict[str, Any] = {net.inputs[0]: _make_input(shape)}
        net.forward(**inputs)
        model = serialize_with_static_shapes(to_onnx(net), net)
        sessions = {
            engine: load_model(model, ops.thread_pool.thread_count)
            for engine, load_model in ENGINE_LOADERS.items()
        }
        native_ms = _measure_milliseconds(partial(net.forward, **inputs))
        engine_ms = {
            engine: _measure_milliseconds(partial(session, inputs))
            for engine, session in sessions.items()
        }
        engine_times = ", ".join(f"{engine} {ms:.3g} ms" for engine, ms in engine_ms.items())
        speedup = min(engine_ms.values()) / native_ms
        print(f"{shape}: caffe_lite {native_ms:.3g} ms, {engine_times}: {speedup:.2f}x")
    return 0


def _parse_shape(text: str) -> Shape:
    return tuple(map(int, text.split(",")))


def _make_input(shape: Shape) -> np.ndarray:
    _, channel_count, height, width = shape
    image = cv2.resize(read_image(SAMPLE_IMAGE_PATH), (width, height))
    planes = image.transpose(2, 0, 1)[:channel_count] / np.float32(128) - 1
    return np.broadcast_to(planes, shape).copy()


def _measure_milliseconds(function: Callable[[], Any]) -> float:
    timer = timeit.Timer(function)
    call_count, _ = timer.autorange()
    return 1000 * statistics.median(timer.repeat(3, call_count)) / call_count
