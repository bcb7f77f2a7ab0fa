"""One image's labels as an annotation file gives them, before validation against the image."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from caffe_lite.datasets.dataset import CocoImage, Objects
from caffe_lite.datasets.issues import Issue, IssueType
from caffe_lite.errors import CaffeError
from caffe_lite.fileio import limits

Record = TypeVar("Record")


@dataclass(frozen=True, eq=False)
class AnnotationFormat:
    """The properties of a file format that affect the discovery of a dataset."""

    name: str
    is_per_image: bool = False
    """Whether each image has a separate file, which is named after the image."""
    has_fixed_labels: bool = False
    """Whether all files of a per-image format take their labels from one predefined set."""
    omits_empty_images: bool = False
    """Whether an export contains only finished images, and no file for one without objects."""


class LabelingTool(Enum):
    """A labeling tool that displays images upright, and whose exports can be recognized."""

    CVAT = auto()
    LABEL_STUDIO = auto()


class Label(NamedTuple):
    """One object, as a reader parses it."""

    name: str
    corners: Sequence[float]
    """x1, y1, x2, y2 in pixels, in the convention that `Annotation.read_objects` is given."""
    difficult: bool = False
    crowd: bool = False
    area: float | None = None
    """The area in pixels, or None for that of the box."""


@dataclass(eq=False, slots=True)
class Annotation:
    """The labels of one image, and the file's statements about that image."""

    file: Path
    format: AnnotationFormat
    image_name: str = ""
    """The image's name or path, as the file gives it."""
    stated_size: tuple[int, int] | None = None
    """The image's (height, width), if the file gives it."""
    objects: Objects | None = None
    """None if the objects are absent or unreadable."""
    issues: list[Issue] = field(default_factory=list)
    declared_classes: Sequence[str] = ()
    """The classes that the file defines, with or without objects."""
    subset: str = ""
    """The name of a group of images, which may also name their directory and their split."""
    is_image_guessed: bool = False
    """Whether no image has the expected name, so that the image was matched by another name."""
    is_relative: bool = False
    """Whether the file gives fractions of the image's size, so that the boxes follow any resize."""
    coco: CocoImage | None = None
    tool: LabelingTool | None = None

    def read_objects(
        self,
        parse_label: Callable[[int, Record], Label],
        records: Sequence[Record],
        *,
        is_one_based: bool = False,
    ) -> None:
        """Set `objects` from the file's `records`, or add an issue if one of them is invalid.

        One invalid record excludes the image, since a skipped object would be trained on as
        background.

        Args:
            parse_label: Converts an index and a record to a Label, or raises CaffeError.
            records: One item of any type for each object.
            is_one_based: Whether corners are the first and last pixels counted from 1, as in VOC.
                Otherwise they are the edges of the box, counted from 0.
        """
        try:
            if len(records) > limits.MAX_BOXES_PER_IMAGE:
                raise CaffeError(
                    f"the image has {len(records):,} objects, more than the limit of "
                    f"{limits.MAX_BOXES_PER_IMAGE:,} objects"
                )
            labels = [parse_label(index, record) for index, record in enumerate(records)]
        except CaffeError as error:
            self.issues.append(self.make_issue(IssueType.BAD_ANNOTATION, str(error)))
            return

        origin = 1 if is_one_based else 0
        names = [sys.intern(" ".join(label.name.split())) for label in labels]
        boxes = []
        areas = []
        for index, label in enumerate(labels):
            x1, y1, x2, y2 = label.corners
            if x1 > x2 or y1 > y2:
                description = describe_object(index, names[index])
                self.issues.append(self.make_issue(IssueType.SWAPPED, description))
                x1, x2 = sorted((x1, x2))
                y1, y2 = sorted((y1, y2))
            box = (x1 - origin, y1 - origin, x2 - 1, y2 - 1)
            box_area = (box[2] - box[0] + 1) * (box[3] - box[1] + 1)
            boxes.append(box)
            areas.append(box_area if label.area is None else label.area)
        self.objects = Objects(
            names=names,
            boxes=np.array(boxes, np.float64) if boxes else np.empty((0, 4)),
            difficult=np.array([label.difficult or label.crowd for label in labels], bool),
            crowd=np.array([label.crowd for label in labels], bool),
            areas=np.array(areas, np.float64),
        )

    def make_issue(self, issue_type: IssueType, detail: str = "") -> Issue:
        """Return an issue that names the file and, if the file covers many images, the image."""
        parts = [detail] if self.format.is_per_image else [self.image_name, detail]
        return Issue(self.file, issue_type, "".join(f": {part}" for part in parts if part))


def describe_object(index: int, name: str) -> str:
    """Return the phrase that identifies an object in a message. Messages count from 1."""
    return f"object {index + 1} ('{name}')"
