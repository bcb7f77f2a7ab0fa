"""The selection of the report's sample images and of its worst errors."""

import heapq
from collections import Counter
from typing import NamedTuple

from caffe_lite.datasets.dataset import Example
from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.evaluator import Evaluation
from caffe_lite.imaging.codecs import read_image
from caffe_lite.visualization.report.error_analysis import (
    DetectionError,
    ErrorType,
    ImageAnalysis,
    LabeledBox,
)
from caffe_lite.visualization.report.images import FramedImage

_SAMPLE_COUNT = 4
_MAX_ERRORS_PER_TYPE = 8


class Figure(NamedTuple):
    """An image with one or more sets of boxes, which are shown side by side."""

    file_name: str
    image: FramedImage | None
    """None if the file cannot be read."""
    boxes_by_caption: dict[str, list[LabeledBox]]


class ErrorGallery(NamedTuple):
    """The number of errors of one type, and the worst of them."""

    title: str
    error_count: int
    figures: list[Figure]


def build_samples(evaluation: Evaluation) -> list[Figure]:
    """Return evenly spaced images, with objects if any have them, and their detections."""
    examples = evaluation.dataset.examples
    if not examples:
        return []
    candidates = [
        index for index, example in enumerate(examples) if example.objects and example.objects.names
    ]
    candidates = candidates or list(range(len(examples)))
    indices = {candidates[step * len(candidates) // _SAMPLE_COUNT] for step in range(_SAMPLE_COUNT)}
    figures = []
    for index in sorted(indices):
        analysis = ImageAnalysis(evaluation, index)
        boxes = {"Ground truth": analysis.ground_truth} if evaluation.is_annotated else {}
        boxes["Detections"] = analysis.detections
        figures.append(_build_figure(examples[index], boxes))
    return figures


def build_error_galleries(evaluation: Evaluation) -> list[ErrorGallery]:
    """Return a gallery for each type of error, or none if the dataset is not annotated."""
    if not evaluation.is_annotated:
        return []
    error_counts = Counter[ErrorType]()
    worst_errors: dict[ErrorType, list[tuple[DetectionError, Example]]] = {
        error_type: [] for error_type in ErrorType
    }
    for index, example in enumerate(evaluation.dataset.examples):
        errors = ImageAnalysis(evaluation, index).find_errors()
        errors.sort(key=lambda error: error.severity)
        error_counts.update(error.type for error in errors)
        # Only an image's worst error of each type competes, or one image could fill a gallery.
        for error_type, error in {error.type: error for error in errors}.items():
            candidates = [*worst_errors[error_type], (error, example)]
            worst_errors[error_type] = heapq.nlargest(
                _MAX_ERRORS_PER_TYPE, candidates, key=lambda candidate: candidate[0].severity
            )

    galleries = []
    for error_type, selection in worst_errors.items():
        figures = [
            _build_figure(example, {error.explanation: error.boxes}, focus_boxes=error.boxes)
            for error, example in selection
        ]
        galleries.append(ErrorGallery(error_type.value, error_counts[error_type], figures))
    return galleries


def _build_figure(
    example: Example,
    boxes_by_caption: dict[str, list[LabeledBox]],
    focus_boxes: list[LabeledBox] | None = None,
) -> Figure:
    try:
        image = FramedImage(read_image(example.image_path), focus_boxes)
    except CaffeError:
        image = None
    return Figure(example.image_path.name, image, boxes_by_caption)
