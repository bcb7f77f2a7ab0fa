"""Compare exported detectors in ONNX Runtime with `Detector.detect`.

Without --net the weights are random, and scaled so that each layer's outputs have a standard
deviation near 1. Times are CPU seconds, so set OMP_NUM_THREADS=1 to exclude waiting threads.
Exits with 1 if fewer than 95% of a net's detections have a match.
"""

import argparse
import time
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from benchmarks.paths import SAMPLE_IMAGE_PATH
from caffe_lite import TEST, Config, Detector, Net
from caffe_lite.detection.architectures.analysis.wiring import find_producer
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.recipe import configure
from caffe_lite.export import to_onnx
from caffe_lite.imaging.codecs import read_image
from caffe_lite.imaging.directories import find_images
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.weights import Weights

MIN_MATCHED_FRACTION = 0.95
BOX_TOLERANCE = 0.1
SCORE_TOLERANCE = 1e-3

_IMAGE_SIZES = [(375, 500), (500, 333), (211, 640)]
_CALIBRATION_SIZE = (160, 192)
_DELTA_STD = 0.2


@dataclass
class _Agreement:
    detection_count: int = 0
    errors: list[np.ndarray] = field(default_factory=list)
    """The box error and the score error of each matched detection."""
    detector_seconds: float = 0
    onnx_seconds: float = 0

    @property
    def matched_fraction(self) -> float:
        return len(self.errors) / max(self.detection_count, 1)

    def format_cells(self) -> str:
        box_error, score_error = np.reshape(self.errors, (-1, 2)).max(0, initial=0)
        return (
            f"{len(self.errors)} of {self.detection_count} | {box_error:.1g} | {score_error:.1g} | "
            f"{self.detector_seconds:.2f} | {self.onnx_seconds:.2f}"
        )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("prototxts", nargs="+", help="test nets")
    parser.add_argument("--net", help="trained weights")
    parser.add_argument("--images", nargs="+", type=Path, help="default: one image at three sizes")
    parser.add_argument("--threshold", type=float, default=0.05)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY VALUE")


def run_command(args: argparse.Namespace) -> int:
    """Print a Markdown table with a row for each net, and return the exit status."""
    cfg = Config()
    cfg.update_from_list(args.set)
    if args.images:
        images = [read_image(path) for path in find_images(args.images)]
    else:
        images = [_read_sample_image(*size) for size in _IMAGE_SIZES]
    print("| Net | Matched | Box error | Score error | Detector, s | ONNX Runtime, s |")
    print("| --- " * 6 + "|")
    fractions = []
    for prototxt in args.prototxts:
        detector = Detector(prototxt, args.net or _make_random_weights(prototxt, cfg), cfg)
        agreement = _compare_detections(detector, images, args.threshold)
        print(f"| {prototxt} | {agreement.format_cells()} |", flush=True)
        fractions.append(agreement.matched_fraction)
    return int(min(fractions) < MIN_MATCHED_FRACTION)


def _read_sample_image(height: int, width: int) -> np.ndarray:
    return cv2.resize(read_image(SAMPLE_IMAGE_PATH), (width, height))


def _make_random_weights(prototxt: str, cfg: Config) -> Weights:
    definition = NetDefinition.read(prototxt)
    net = Net(definition, TEST, cfg=configure(definition, TEST, base=cfg))
    net.cfg.TEST.RPN_POST_NMS_TOP_N = 8
    spec = analyze_graph(net.graph)
    assert spec.outputs.im_info, "random weights require a net with an RPN; pass --net"
    image_blob = net.blobs[spec.outputs.image.name]
    image_blob.reshape(1, 3, *_CALIBRATION_SIZE)
    pixels = _read_sample_image(*_CALIBRATION_SIZE) - net.cfg.PIXEL_MEANS
    image_blob.data[0] = pixels.transpose(2, 0, 1)
    net.blobs[spec.outputs.im_info.name].data.flat[:] = [*_CALIBRATION_SIZE, 1, 1]
    deltas = [*(layer.deltas for layer in spec.proposal_layers), spec.outputs.deltas]
    regressors = [find_producer(value, "Pooling", "PSROIPooling") for value in deltas if value]

    rng = np.random.default_rng(0)
    for node in net.graph.nodes:
        blobs = node.layer.blobs
        is_normalization = node.layer.type in ("BatchNorm", "Scale")
        for blob in blobs:
            noise = rng.standard_normal(blob.shape, np.float32)
            blob.data[...] = 1 + 0.1 * noise if is_normalization else noise
        if is_normalization and len(blobs) > 1:  # Center BatchNorm's mean or Scale's bias at 0.
            blobs[0 if node.layer.type == "BatchNorm" else -1].data[...] -= 1
        net.run_forward([node])
        if blobs and not is_normalization:
            target_std = _DELTA_STD if node in regressors else 1
            factor = target_std / net.blobs[node.tops[0].name].data.std()
            for blob in blobs:
                blob.data[...] *= factor
            net.run_forward([node])
    return net.get_weights()


def _compare_detections(
    detector: Detector, images: list[np.ndarray], threshold: float
) -> _Agreement:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = to_onnx(detector, threshold=threshold).SerializeToString()
    session = onnxruntime.InferenceSession(model, options)
    detector.detect(images[0])  # The first run of each is a warm-up.
    session.run(None, {"image": images[0]})

    agreement = _Agreement()
    for image in images:
        start_time = time.process_time()
        detections = detector.detect(image, threshold)
        switch_time = time.process_time()
        boxes, scores, class_ids = session.run(None, {"image": image})[:3]
        agreement.onnx_seconds += (time.process_time() - switch_time) / len(images)
        agreement.detector_seconds += (switch_time - start_time) / len(images)
        agreement.detection_count += max(len(detections), len(scores))
        for detection in detections:
            errors = np.column_stack(
                [abs(boxes - detection.box).max(1), abs(scores - detection.score)]
            )
            is_close = (errors < [BOX_TOLERANCE, SCORE_TOLERANCE]).all(1)
            agreement.errors.extend(errors[is_close & (class_ids == detection.class_id)][:1])
    return agreement
