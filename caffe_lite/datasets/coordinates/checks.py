"""Errors for boxes whose coordinate system cannot be inferred, with the option that settles it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from caffe_lite.datasets.coordinates.systems import (
    IMAGE_SYSTEM,
    AnnotatedImage,
    Candidates,
    CoordinateSystem,
    Rotation,
)
from caffe_lite.datasets.label_options import OPTIONS_FILE, find_label_options
from caffe_lite.errors import CaffeError

_MIN_MISPLACED_ANNOTATIONS = 3
_MAX_MISPLACED_FRACTION = 1 / 4


def was_rotated(candidates: Candidates) -> bool:
    """Return whether the pixels were rotated after labeling, with no tag to give the direction."""
    quarter_turns = (Rotation.CLOCKWISE, Rotation.COUNTERCLOCKWISE)
    if IMAGE_SYSTEM in candidates:
        return False
    return any(system.rotation in quarter_turns for system in candidates)


def is_ambiguous(candidates: Candidates) -> bool:
    """Return whether several systems remain possible for an image that is not excluded."""
    return len(candidates) > 1 and not was_rotated(candidates)


def reject_ambiguous_images(
    images: Sequence[AnnotatedImage], candidates: Mapping[AnnotatedImage, Candidates]
) -> None:
    """Raise a CaffeError that lists the applicable label options, if any image is ambiguous."""
    ambiguous_images = [image for image in images if is_ambiguous(candidates[image])]
    if not ambiguous_images:
        return
    image = ambiguous_images[0]
    causes = []
    option_lines = []
    if len({system.is_scaled for system in candidates[image]}) > 1:
        causes.append(
            f"the annotation's size is {image.describe_sizes()}, so the image may have been "
            "resized after labeling, or the size may be stale"
        )
        option_lines += [
            "box_scale: annotation     # the boxes fit the stated size; scale them to the image",
            "box_scale: image          # the boxes fit the image as it is",
        ]
    if {Rotation.NONE, Rotation.EXIF} <= {system.rotation for system in candidates[image]}:
        causes.append(
            f"{image.path} has EXIF orientation {image.orientation}, so the boxes may have been "
            "drawn on the upright image or on the stored pixels"
        )
        option_lines += [
            "box_orientation: upright  # the labeling tool applied the orientation tag",
            "box_orientation: stored   # the labeling tool ignored it",
        ]
    message = (
        f"{image.annotation.file}: ambiguous box coordinates ({len(ambiguous_images)} annotations "
        f"in all): {'; '.join(causes)}. Neither the boxes nor the pixels show which. Write the "
        f"line that applies into {_get_options_path(image)}, and view check-data's contact sheet:"
    )
    raise CaffeError("\n  ".join([message, *option_lines]))


def check_box_placement(systems: Mapping[AnnotatedImage, CoordinateSystem]) -> None:
    """Raise CaffeError if many boxes lie outside their images, as after an unrecorded resize."""
    if len(systems) < _MIN_MISPLACED_ANNOTATIONS:
        return
    images = list(systems)
    boxes = np.concatenate([image.convert_boxes(system) for image, system in systems.items()])
    image_indices = np.repeat(np.arange(len(images)), [len(image.boxes) for image in images])
    image_extents = np.array([image.size[::-1] for image in images])[image_indices]
    is_outside = ((boxes[:, :2] + boxes[:, 2:]) / 2 > image_extents).any(axis=1)
    misplaced_indices = np.unique(image_indices[is_outside])
    if (
        is_outside.mean() <= _MAX_MISPLACED_FRACTION
        or len(misplaced_indices) < _MIN_MISPLACED_ANNOTATIONS
    ):
        return
    image = images[misplaced_indices[0]]
    if find_label_options(image.annotation.file.parent).box_scale != "image":
        raise CaffeError(
            f"{image.annotation.file}: {is_outside.sum()} of {len(boxes)} boxes, here and in the "
            f"other annotations, have their center outside the image ({image.path} is "
            f"{image.size[1]}x{image.size[0]}). If the images were resized after labeling, give "
            "each annotation the width and height that it was drawn at. If the boxes are correct, "
            f"write 'box_scale: image' into {_get_options_path(image)}"
        )


def _get_options_path(image: AnnotatedImage) -> Path:
    return image.annotation.file.parent / OPTIONS_FILE
