"""Class names for weights or detections that store none, confirmed against labeled images."""

import logging
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from caffe_lite.datasets.dataset import Dataset, Example, Objects
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.structures.boxes import compute_ious
from caffe_lite.structures.class_matching import find_missing_classes, match_classes
from caffe_lite.structures.class_names import get_standard_classes
from caffe_lite.structures.detections import Detection

log = logging.getLogger("caffe_lite")

_IMAGES_PER_CLASS = 10
_MIN_IOU = 0.5
_MAX_LISTED_CLASSES = 100

DetectFunction = Callable[[Sequence[Example]], Iterable[Sequence[Detection]]]
"""A function from examples to the detections of each, by descending score, for all outputs."""


def infer_class_names(
    dataset: Dataset, output_count: int, detect: DetectFunction, origin: str
) -> list[str]:
    """Return names for the first outputs of a net whose weights or detections store none.

    The dataset's order is used only if it is the only possible one, or if detections confirm it.

    Args:
        dataset: The dataset that is going to be scored.
        output_count: The number of the net's outputs, without the background.
        detect: The source of detections, which is called at most once, on a sample of `dataset`.
        origin: The path of the weights or detections, for error messages.

    Raises:
        CaffeError: The names cannot be inferred, so the user must give them.
    """
    standard_classes = get_standard_classes(output_count + 1)
    if standard_classes and not find_missing_classes(standard_classes, dataset.classes):
        if len(dataset.classes) in (0, output_count):
            return list(standard_classes)
        # A net for VOC or COCO is often reused unchanged, for a few classes in its first outputs.
        return _infer_class_order(dataset, output_count, detect, origin, standard_classes)
    if not dataset.classes:
        return [f"class{index + 1}" for index in range(output_count)]
    if output_count < len(dataset.classes):
        raise CaffeError(
            f"{origin} scores {output_count} classes and the background, but {dataset.name} has "
            f"{len(dataset.classes)}: {format_list(dataset.classes)}. Name the net's with --classes"
        )
    if output_count == 1:
        return dataset.classes
    return _infer_class_order(dataset, output_count, detect, origin)


def check_shared_classes(classes: Sequence[str], dataset: Dataset, origin: str) -> None:
    """Raise a CaffeError if `dataset` has classes, but none of the detector's `classes`."""
    if dataset.classes and find_missing_classes(classes, dataset.classes) == dataset.classes:
        raise CaffeError(
            f"{origin} detects {format_list(classes)}, but {dataset.name} has none of "
            f"those: its classes are {format_list(dataset.classes)}"
        )


def _infer_class_order(
    dataset: Dataset,
    output_count: int,
    detect: DetectFunction,
    origin: str,
    standard_classes: Sequence[str] = (),
) -> list[str]:
    """Return the dataset's classes or `standard_classes`, whichever the detections support.

    An order is conclusive if it labels more than half of the sampled objects correctly, and no
    other order labels more. `standard_classes`, which are VOC's or COCO's, are returned unless an
    order of the first outputs is conclusive.
    """
    examples = _sample_examples(dataset)
    confusion = np.zeros((len(dataset.classes), output_count), int)
    object_count = 0
    for example, detections in zip(examples, detect(examples)):
        assert example.objects
        objects = example.objects.select_rows(np.flatnonzero(~example.objects.difficult).tolist())
        object_count += len(objects.names)
        _add_votes(confusion, objects, objects.get_class_ids(dataset.classes) - 1, detections)

    class_indices, output_indices = linear_sum_assignment(confusion, maximize=True)
    best_count = confusion[class_indices, output_indices].sum()
    is_conclusive = 2 * best_count > object_count
    if standard_classes:
        standard_indices = match_classes(standard_classes, dataset.classes)
        standard_count = confusion[class_indices, standard_indices].sum()
        uses_first_outputs = output_indices.max() < len(dataset.classes)
        if not (is_conclusive and uses_first_outputs and standard_count < best_count):
            return list(standard_classes)
    class_list = format_list(dataset.classes, _MAX_LISTED_CLASSES)
    if is_conclusive and confusion.trace() == best_count:
        log.info(
            "The weights name no classes, and their detections confirm the data's order: %s",
            class_list,
        )
        return dataset.classes
    finding = "the detections do not confirm the data's order"
    if is_conclusive:
        names = dict(zip(output_indices, dataset.classes))
        order = ",".join(names.get(index, f"class{index + 1}") for index in range(max(names) + 1))
        finding = f"the detections fit the order {order}, not the data's"
    raise CaffeError(
        f"{origin}: no class names are stored, and {finding} ({class_list}). "
        "Give the names in the order of the net's outputs with --classes"
    )


def _sample_examples(dataset: Dataset) -> list[Example]:
    """Return the first `_IMAGES_PER_CLASS` examples in which each class occurs."""
    image_counts = np.zeros(len(dataset.classes), int)
    examples = []
    for example in dataset.examples:
        if example.objects:
            class_ids = example.objects.get_class_ids(dataset.classes)[~example.objects.difficult]
            class_indices = np.unique(class_ids[class_ids > 0]) - 1
            if (image_counts[class_indices] < _IMAGES_PER_CLASS).any():
                image_counts[class_indices] += 1
                examples.append(example)
    return examples


def _add_votes(
    confusion: np.ndarray,
    objects: Objects,
    class_indices: np.ndarray,
    detections: Sequence[Detection],
) -> None:
    """Count in `confusion`, (classes, outputs), the output of each object's best detection."""
    boxes = np.reshape([detection.box for detection in detections], (-1, 4))
    match_masks = compute_ious(objects.boxes, boxes) >= _MIN_IOU
    for class_index, is_match in zip(class_indices, match_masks):
        if class_index >= 0 and is_match.any():
            confusion[class_index, detections[int(is_match.argmax())].class_id - 1] += 1
