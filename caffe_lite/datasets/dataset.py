"""The in-memory representation of a dataset, which is the same for every annotation format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from caffe_lite.datasets.issues import Issue
from caffe_lite.structures.class_matching import make_class_lookup

Metric = Literal["voc07", "area", "coco"]
"""A definition of average precision. docs/datasets.md describes each."""


@dataclass(slots=True)
class Objects:
    """The G labeled objects of one image."""

    names: list[str]
    """The class names, as the annotation spells them."""
    boxes: np.ndarray
    """(G, 4) float64 x1, y1, x2, y2. In a Dataset, they are clipped to the image."""
    difficult: np.ndarray
    """(G,) bool, True for the objects that are neither trained on nor scored."""
    crowd: np.ndarray = field(default_factory=lambda: np.empty(0, bool))
    """(G,) bool, True for the difficult regions that hold many objects. The default is False."""
    areas: np.ndarray = field(default_factory=lambda: np.empty(0))
    """(G,) float64, in pixels. COCO gives the areas of segmentations; the default is the boxes'."""

    def __post_init__(self) -> None:
        if not len(self.crowd):
            self.crowd = np.zeros(len(self.names), bool)
        if not len(self.areas):
            self.areas = (self.boxes[:, 2:] - self.boxes[:, :2] + 1).prod(axis=1)

    def select_rows(self, rows: Sequence[int]) -> "Objects":
        """Return the objects at the indices `rows`, in that order."""
        rows = list(rows)
        return Objects(
            names=[self.names[row] for row in rows],
            boxes=self.boxes[rows],
            difficult=self.difficult[rows],
            crowd=self.crowd[rows],
            areas=self.areas[rows],
        )

    def get_class_ids(self, classes: Sequence[str]) -> np.ndarray:
        """Return (G,) int32 class ids, where `classes[0]` has id 1, and an unknown name has -1."""
        indices = np.fromiter(map(make_class_lookup(classes), self.names), np.int32)
        return indices + (indices >= 0)


class ListPosition(NamedTuple):
    """An image's position in a list. py-faster-rcnn's box files identify images only by it."""

    list_file: Path
    entry_index: int
    entry_count: int
    """The number of images in the list, including the unusable ones."""


@dataclass(eq=False)
class CocoFile:
    """The ids that a COCO annotation file defines."""

    path: Path
    image_ids: list[Any]
    categories: dict[Any, str]
    """The class names by category id."""


class CocoImage(NamedTuple):
    """An image's record in a COCO file, unmodified, for COCO's result files and AP."""

    file: CocoFile
    id: Any
    objects: Objects | None = None
    """The objects before any repair."""
    bboxes: np.ndarray | None = None
    """(G, 4) float64 x, y, width, height of `objects`."""


@dataclass(slots=True)
class Example:
    """One usable image of a dataset."""

    id: str
    image_path: Path
    objects: Objects | None
    """None in a test set that is published without annotations."""
    size: tuple[int, int]
    """The (height, width) of the image that `read_image` returns."""
    proposals: np.ndarray | None = None
    """(R, 4) float32 boxes, for a net without an RPN."""
    part_index: int = 0
    """An index into the dataset's `part_names`."""
    list_position: ListPosition | None = None
    coco: CocoImage | None = None


@dataclass
class Dataset:
    """A validated set of images and their labels, which py-faster-rcnn calls an imdb."""

    name: str
    split: str
    examples: list[Example]
    classes: list[str]
    """The class names, without the background."""
    metric: Metric = "area"
    submission_directory: Path | None = None
    """The directory in which the VOC devkit expects result files."""
    imdb: str = ""
    """The name with which `open_imdb` opens this dataset again."""
    issues: list[Issue] = field(default_factory=list)
    part_names: list[str] = field(default_factory=list)
    """The names of the datasets that were joined. The default is `[name]`."""
    omissions: list[Issue] = field(default_factory=list)
    """The `issues` that excluded a labeled image from this dataset."""

    def __post_init__(self) -> None:
        self.part_names = self.part_names or [self.name]

    def group_examples_by_part(self) -> list[list[Example]]:
        """Return the examples of each joined dataset, in the order of `part_names`."""
        return [
            [example for example in self.examples if example.part_index == part_index]
            for part_index in range(len(self.part_names))
        ]


def concatenate_objects(examples: Sequence[Example]) -> tuple[Objects, np.ndarray]:
    """Return the G objects of all `examples`, and the (G,) int index of each object's example."""
    parts = [example.objects for example in examples if example.objects]
    objects = Objects(
        names=[name for part in parts for name in part.names],
        boxes=np.concatenate([np.empty((0, 4)), *(part.boxes for part in parts)]),
        difficult=np.concatenate([np.empty(0, bool), *(part.difficult for part in parts)]),
        crowd=np.concatenate([np.empty(0, bool), *(part.crowd for part in parts)]),
        areas=np.concatenate([np.empty(0), *(part.areas for part in parts)]),
    )
    return objects, np.repeat(np.arange(len(examples)), count_objects_per_image(examples))


def count_objects_per_image(examples: Sequence[Example]) -> np.ndarray:
    """Return the number of objects in each example, as (len(examples),) int."""
    counts = [len(example.objects.names) if example.objects else 0 for example in examples]
    return np.array(counts, int)
