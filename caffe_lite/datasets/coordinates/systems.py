"""The coordinate systems that an annotation's boxes may be in, and conversion to image pixels."""

from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from caffe_lite.datasets.annotation import Annotation, LabelingTool
from caffe_lite.datasets.label_options import LabelOptions
from caffe_lite.imaging.raster import orient_size

Size = tuple[int, int]
"""A (height, width) in pixels."""

_EDGE_OFFSETS = np.array([0, 0, 1, 1])
"""The offsets from a box's first and last pixels to its edges."""
_EDGE_TOLERANCE = 1.05
"""Boxes that are drawn by hand often cross the image's edge slightly."""
_ASPECT_RATIO_TOLERANCE = 0.01


class Rotation(Enum):
    """The rotation that the pixels have undergone since the boxes were drawn on them."""

    NONE = auto()
    EXIF = auto()
    """The boxes were drawn on the stored pixels, without the orientation tag."""
    CLOCKWISE = auto()
    COUNTERCLOCKWISE = auto()


class CoordinateSystem(NamedTuple):
    """The relation between an annotation's coordinates and the upright image's pixels."""

    is_scaled: bool
    """Whether the boxes are in units of the stated size, which is not the image's size."""
    rotation: Rotation


IMAGE_SYSTEM = CoordinateSystem(is_scaled=False, rotation=Rotation.NONE)
"""The pixels of the upright image, in which a Dataset holds all boxes."""

Candidates = tuple[CoordinateSystem, ...]
"""The systems that are possible for an annotation."""


@dataclass(eq=False, slots=True)
class AnnotatedImage:
    """An annotation that has boxes, with the measurements of its image."""

    annotation: Annotation
    boxes: np.ndarray
    """(G, 4) float64 x1, y1, x2, y2 in the annotation's coordinate system."""
    path: Path
    size: Size
    """The size of the upright image."""
    orientation: int
    """The EXIF orientation tag, from 1 to 8."""
    contrasts: dict[CoordinateSystem, float] = field(default_factory=dict)
    """A cache of the boxes' contrast in each system, so that the image is decoded only once."""

    @property
    def stored_size(self) -> Size:
        """The size before the orientation tag is applied."""
        return orient_size(self.size, self.orientation)  # Swapping the axes is self-inverse.

    @property
    def has_other_size(self) -> bool:
        """Whether the annotation states a size that is neither the upright nor the stored one."""
        return self.annotation.stated_size not in (None, self.size, self.stored_size)

    @property
    def stated_rotation(self) -> Rotation | None:
        """The rotation that the stated size implies, if the orientation tag swaps the axes."""
        if self.orientation < 5:
            return None
        return {1: Rotation.NONE, -1: Rotation.EXIF}.get(self._compare_aspects())

    @property
    def has_size_from_header(self) -> bool:
        """Whether the tool states the stored size for boxes that were drawn upright."""
        annotation = self.annotation
        return annotation.tool is LabelingTool.LABEL_STUDIO and annotation.coco is not None

    def describe_sizes(self) -> str:
        """Return a phrase that contrasts the stated size with the image's."""
        assert self.annotation.stated_size
        stated_height, stated_width = self.annotation.stated_size
        height, width = self.size
        return f"{stated_width}x{stated_height}, but the image is {width}x{height}"

    def list_candidates(self, options: LabelOptions) -> Candidates:
        """Return the possible systems, starting with the one that the annotation states."""
        if self.orientation == 1 or options.box_orientation == "upright":
            rotations = [Rotation.NONE]
        elif options.box_orientation == "stored":
            rotations = [Rotation.EXIF]
        else:
            rotations = [Rotation.NONE, Rotation.EXIF]
        candidates = [
            CoordinateSystem(is_scaled, rotation)
            for is_scaled in self._list_scalings(options)
            for rotation in rotations
        ]
        if options.box_scale == "auto" and self._is_sideways():
            candidates.append(CoordinateSystem(is_scaled=True, rotation=Rotation.CLOCKWISE))
            candidates.append(CoordinateSystem(is_scaled=True, rotation=Rotation.COUNTERCLOCKWISE))
        return tuple(candidates)

    def get_source_size(self, system: CoordinateSystem) -> Size:
        """Return the size of the image that the boxes were drawn on, if they are in `system`."""
        stated_size = self.annotation.stated_size
        if not (system.is_scaled and stated_size):
            return self.stored_size if system.rotation is Rotation.EXIF else self.size
        return stated_size if self.stated_rotation in (None, system.rotation) else stated_size[::-1]

    def fits_system(self, system: CoordinateSystem) -> bool:
        """Return whether all boxes lie within the image, to a tolerance, assuming `system`."""
        max_corner = np.array(self.get_source_size(system)[::-1], float) * _EDGE_TOLERANCE
        return bool((self.boxes[:, 2:] <= max_corner).all())

    def convert_boxes(self, system: CoordinateSystem) -> np.ndarray:
        """Return the (G, 4) float64 boxes in the upright image's pixels, assuming `system`."""
        if system == IMAGE_SYSTEM:
            return self.boxes
        orientation = {
            Rotation.NONE: 1,
            Rotation.EXIF: self.orientation,
            Rotation.CLOCKWISE: 6,
            Rotation.COUNTERCLOCKWISE: 8,
        }[system.rotation]
        edges = self.boxes + _EDGE_OFFSETS
        source_extent = np.array(self.get_source_size(system)[::-1], float)
        if orientation >= 5:
            edges = edges[:, [1, 0, 3, 2]]
            source_extent = source_extent[::-1]
        if orientation in (2, 3, 6, 7):
            edges[:, [0, 2]] = source_extent[0] - edges[:, [2, 0]]
        if orientation in (3, 4, 7, 8):
            edges[:, [1, 3]] = source_extent[1] - edges[:, [3, 1]]
        return np.asarray(edges * np.tile(self.size[::-1] / source_extent, 2) - _EDGE_OFFSETS)

    def _list_scalings(self, options: LabelOptions) -> list[bool]:
        """Return the possible values of `CoordinateSystem.is_scaled`."""
        stated_size = self.annotation.stated_size
        if not (stated_size and self.has_other_size):
            return [False]
        if self.annotation.is_relative or options.box_scale == "annotation":
            return [True]
        is_off_by_one = all(
            abs(stated - actual) <= 1 for stated, actual in zip(stated_size, self.size)
        )
        return [False] if is_off_by_one or options.box_scale == "image" else [True, False]

    def _is_sideways(self) -> bool:
        """Return whether the stated aspect ratio is the image's inverse, with no EXIF rotation."""
        stated_size = self.annotation.stated_size
        if self.orientation != 1 or not stated_size or self._compare_aspects() >= 0:
            return False
        ratio_product = stated_size[0] * self.size[0] / (stated_size[1] * self.size[1])
        return abs(ratio_product - 1) < _ASPECT_RATIO_TOLERANCE

    def _compare_aspects(self) -> int:
        """Return 1 if the stated and actual sizes are both portrait or both landscape.

        Return -1 if there is one of each, and 0 if either is square or no size is stated.
        """
        stated_size = self.annotation.stated_size
        return _get_aspect(stated_size) * _get_aspect(self.size) if stated_size else 0


def _get_aspect(size: Size) -> int:
    """Return 1 for portrait, -1 for landscape and 0 for square."""
    return (size[0] > size[1]) - (size[0] < size[1])
