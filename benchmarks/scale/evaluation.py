"""Measure the time and memory to evaluate detections and write the results and the report.

Each image has 100 synthetic detections, 20 of them near an object. No image file is read.
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from caffe_lite.cli.scoring_options import add_metric_option
from caffe_lite.datasets.dataset import Dataset, Example, Objects
from caffe_lite.detection.workflows.results import ResultWriter
from caffe_lite.evaluation.saved_detections import convert_rows_to_detections

_DETECTION_COUNT = 100
_NEAR_OBJECT_COUNT = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("images", type=int, help="the number of images")
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument("--objects", type=int, default=7, help="per image")
    add_metric_option(parser)


def run_command(args: argparse.Namespace) -> int:
    """Print the CPU time of what `caffe-lite test` does after detection, and the peak memory."""
    rng = np.random.default_rng(0)
    classes = [f"c{index}" for index in range(args.classes)]
    examples = []
    detections = []
    for index in range(args.images):
        objects, rows = _generate_image(rng, classes, args.objects)
        examples.append(Example(str(index), Path(f"{index}.jpg"), objects, (480, 640)))
        detections.append(convert_rows_to_detections(rows, classes))
    dataset = Dataset("synthetic", "test", examples, classes, args.metric or "voc07")
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.process_time()
        writer = ResultWriter(Path(output_directory), dataset)
        writer.write_results(detections, classes, model_name="", metadata={})
        seconds = time.process_time() - start_time
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"{seconds:.1f} s of CPU time, {peak_megabytes:.0f} MB at the peak")
    return 0


def _generate_image(
    rng: np.random.Generator, classes: list[str], object_count: int
) -> tuple[Objects, np.ndarray]:
    """Return an image's objects, and its detections as (D, 6) rows of box, score and class ID."""
    count = _DETECTION_COUNT + object_count
    all_boxes = rng.uniform(4, 200, (count, 2, 2)).cumsum(1).reshape(count, 4)
    boxes, gt_boxes = np.split(all_boxes, [_DETECTION_COUNT])
    labels, gt_labels = np.split(rng.integers(0, len(classes), count), [_DETECTION_COUNT])
    gt_indices = rng.integers(0, object_count, _NEAR_OBJECT_COUNT)
    boxes[:_NEAR_OBJECT_COUNT] = gt_boxes[gt_indices] + rng.normal(0, 4, (_NEAR_OBJECT_COUNT, 4))
    labels[:_NEAR_OBJECT_COUNT] = gt_labels[gt_indices]
    scores = rng.random(_DETECTION_COUNT)
    scores[_NEAR_OBJECT_COUNT:] **= 30  # Most false positives have low scores.
    names = [classes[label] for label in gt_labels]
    objects = Objects(names, gt_boxes.copy(), np.zeros(object_count, bool))
    return objects, np.column_stack([boxes, scores, labels + 1])
