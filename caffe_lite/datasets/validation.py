"""Validation of a dataset's images, and repair of the boxes that disagree with them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from caffe_lite.datasets.annotation import Annotation, describe_object
from caffe_lite.datasets.coordinates.checks import (
    check_box_placement,
    is_ambiguous,
    reject_ambiguous_images,
    was_rotated,
)
from caffe_lite.datasets.coordinates.inference import infer_systems
from caffe_lite.datasets.coordinates.systems import (
    IMAGE_SYSTEM,
    AnnotatedImage,
    CoordinateSystem,
    Rotation,
    Size,
)
from caffe_lite.datasets.dataset import CocoImage, Example, Objects
from caffe_lite.datasets.discovery.layout import DatasetLayout
from caffe_lite.datasets.discovery.selection import Entry, Selection
from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.errors import CaffeError
from caffe_lite.imaging.codecs import measure_image
from caffe_lite.imaging.prefetch import map_in_threads
from caffe_lite.structures.boxes import clip_boxes
from caffe_lite.structures.class_matching import normalize_class_name

_MAX_UNREPORTED_CLIP = 0.5
"""Clipping a box by at most this many pixels only corrects rounding, and is not reported."""


class _MeasuredImage(NamedTuple):
    size: Size
    annotated: AnnotatedImage | None
    """None if the image has no boxes."""


_Measurement = _MeasuredImage | list[Issue]
"""A usable image, or the issues that exclude it."""


def validate_selection(
    selection: Selection, layout: DatasetLayout | None = None
) -> tuple[list[Example], list[Issue]]:
    """Return the usable examples, and the issues for everything that was repaired or excluded.

    The other images of `layout` are consulted if those of `selection` leave their boxes ambiguous.

    Raises:
        CaffeError: If the boxes' coordinate system is ambiguous, or is evidently not pixels.
    """
    _reject_fractional_coordinates(selection)
    has_issues = any(entry.annotation and entry.annotation.issues for entry in selection.entries)
    measurements = _measure_entries(selection.entries, selection.is_labeled or has_issues)
    systems = _choose_systems(_list_annotated_images(measurements), selection, layout)
    check_box_placement(systems)

    examples = []
    issues = list(selection.issues)
    for entry, measurement in zip(selection.entries, measurements):
        if not isinstance(measurement, _MeasuredImage):
            entry_issues = measurement
        elif measurement.annotated and measurement.annotated not in systems:
            image = measurement.annotated
            entry_issues = [image.annotation.make_issue(IssueType.SIDEWAYS, image.describe_sizes())]
        else:
            example, entry_issues = _build_example(entry, measurement, systems)
            examples.append(example)
        issues += [issue._replace(image_path=entry.image_path) for issue in entry_issues]
    return examples, issues


def _reject_fractional_coordinates(selection: Selection) -> None:
    annotations = [
        entry.annotation for entry in selection.entries if entry.annotation and entry.object_names
    ]
    if annotations and all(
        annotation.objects and annotation.objects.boxes.max() <= 0 for annotation in annotations
    ):
        raise CaffeError(
            f"{annotations[0].file}: no coordinate is above 1, here or in the other annotations. "
            "Coordinates must be in pixels, not fractions of the image"
        )


def _measure_entries(entries: Sequence[Entry], needs_labels: bool) -> list[_Measurement]:
    return list(map_in_threads(partial(_measure_entry, needs_labels=needs_labels), entries))


def _measure_entry(entry: Entry, needs_labels: bool) -> _Measurement:
    annotation = entry.annotation
    if needs_labels and not entry.is_labeled:
        if annotation and annotation.issues:
            return annotation.issues
        return [Issue(entry.image_path, IssueType.UNLABELED)]
    try:
        size, orientation = measure_image(entry.image_path)
    except CaffeError as error:
        return [Issue.from_error(entry.image_path, IssueType.BAD_IMAGE, error)]
    if not (annotation and annotation.objects):
        return _MeasuredImage(size, None)
    image = AnnotatedImage(
        annotation, annotation.objects.boxes, entry.image_path, size, orientation
    )
    if annotation.is_image_guessed and image.has_other_size:
        detail = f"{entry.image_path} does not have the stated size"
        return [annotation.make_issue(IssueType.AMBIGUOUS_IMAGE, detail)]
    return _MeasuredImage(size, image if entry.object_names else None)


def _list_annotated_images(measurements: Sequence[_Measurement]) -> list[AnnotatedImage]:
    return [
        measurement.annotated
        for measurement in measurements
        if isinstance(measurement, _MeasuredImage) and measurement.annotated
    ]


def _choose_systems(
    images: list[AnnotatedImage], selection: Selection, layout: DatasetLayout | None
) -> dict[AnnotatedImage, CoordinateSystem]:
    """Return each image's coordinate system, omitting images rotated in an unknown direction."""
    candidates = infer_systems(images)
    if layout and any(map(is_ambiguous, candidates.values())):
        measurements = _measure_entries(layout.find_annotated_outside(selection), needs_labels=True)
        candidates = infer_systems(images + _list_annotated_images(measurements))
    reject_ambiguous_images(images, candidates)
    return {image: candidates[image][0] for image in images if not was_rotated(candidates[image])}


def _build_example(
    entry: Entry, measurement: _MeasuredImage, systems: dict[AnnotatedImage, CoordinateSystem]
) -> tuple[Example, list[Issue]]:
    size, image = measurement
    example = Example(entry.id, entry.image_path, None, size, list_position=entry.list_position)
    annotation = entry.annotation
    if annotation is None:
        return example, []
    example.objects = annotation.objects
    example.coco = annotation.coco
    if image is None or example.objects is None:
        return example, annotation.issues

    system = systems[image]
    if system != IMAGE_SYSTEM:
        area_ratio = math.prod(size) / math.prod(image.get_source_size(system))
        areas = example.objects.areas * area_ratio
        example.objects = replace(example.objects, boxes=image.convert_boxes(system), areas=areas)
        if example.coco:  # The file's unconverted boxes would not match the detections.
            example.coco = CocoImage(example.coco.file, example.coco.id)
    example.objects, box_issues = _repair_boxes(annotation, example.objects, size)
    return example, annotation.issues + _list_conversion_issues(image, system) + box_issues


def _list_conversion_issues(image: AnnotatedImage, system: CoordinateSystem) -> list[Issue]:
    issues = []
    if image.has_other_size:
        issue_type = IssueType.RESIZED if system.is_scaled else IssueType.WRONG_SIZE
        issues.append(image.annotation.make_issue(issue_type, image.describe_sizes()))
    if system.rotation is Rotation.EXIF:
        detail = f"orientation {image.orientation}"
        issues.append(image.annotation.make_issue(IssueType.EXIF_ROTATED, detail))
    return issues


def _repair_boxes(
    annotation: Annotation, objects: Objects, image_size: Size
) -> tuple[Objects, list[Issue]]:
    """Clip the boxes to the image, and remove those that are outside it, empty or repeated."""
    height, width = image_size
    clipped_boxes = clip_boxes(objects.boxes, height, width)
    kept_indices: dict[tuple[str | float, ...], int] = {}
    issues = []
    rows = zip(objects.names, objects.boxes.tolist(), clipped_boxes.tolist())
    for index, (name, box, clipped) in enumerate(rows):
        if box[0] >= width or box[1] >= height or min(box[2:]) < 0:
            issue_type = IssueType.OUTSIDE
        elif clipped[2] <= clipped[0] or clipped[3] <= clipped[1]:
            issue_type = IssueType.NO_AREA
        elif kept_indices.setdefault((normalize_class_name(name), *clipped), index) != index:
            issue_type = IssueType.REPEATED
        elif box != clipped and _measure_shift(box, clipped) > _MAX_UNREPORTED_CLIP:
            issue_type = IssueType.CLIPPED
        else:
            continue
        issues.append(annotation.make_issue(issue_type, describe_object(index, name)))
    if len(kept_indices) < len(objects.names) or (clipped_boxes != objects.boxes).any():
        objects = replace(objects, boxes=clipped_boxes).select_rows(list(kept_indices.values()))
    return objects, issues


def _measure_shift(box: list[float], other_box: list[float]) -> float:
    return max(abs(before - after) for before, after in zip(box, other_box))
