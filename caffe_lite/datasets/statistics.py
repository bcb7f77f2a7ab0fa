"""Statistics of a dataset's classes, box sizes and image sizes."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from caffe_lite.datasets.dataset import Dataset, concatenate_objects

ALL_CLASSES = "(all)"
"""The key under which a result by class holds the result for all classes together."""
SIZE_PERCENTILES = (0, 5, 50, 95, 100)


class Count(NamedTuple):
    """A number of boxes, and of the images that hold them."""

    image_count: int
    box_count: int


class ObjectCounts(NamedTuple):
    """The numbers of a dataset's images and boxes, including the difficult ones."""

    by_class: dict[str, Count]
    total: Count
    empty_image_count: int
    difficult_count: int
    has_crowds: bool


class BoxSizes(NamedTuple):
    """The distribution of the sizes of some boxes."""

    percentiles: np.ndarray
    """The square root of the area in pixels, at each of SIZE_PERCENTILES."""
    median_aspect_ratio: float
    """The median of width / height."""


def count_objects(dataset: Dataset) -> ObjectCounts:
    """Count the images and boxes of each of the dataset's classes."""
    objects, image_indices = concatenate_objects(dataset.examples)
    groups = group_by_class(image_indices, objects.get_class_ids(dataset.classes), dataset.classes)
    counts = {name: Count(len(np.unique(group)), len(group)) for name, group in groups.items()}
    return ObjectCounts(
        by_class={name: counts.get(name, Count(0, 0)) for name in dataset.classes},
        total=Count(len(dataset.examples), len(image_indices)),
        empty_image_count=len(dataset.examples) - len(np.unique(image_indices)),
        difficult_count=int(objects.difficult.sum()),
        has_crowds=bool(objects.crowd.any()),
    )


def measure_box_sizes(dataset: Dataset) -> dict[str, BoxSizes]:
    """Return the box sizes of each class that has boxes, and of ALL_CLASSES."""
    objects, _ = concatenate_objects(dataset.examples)
    sizes = objects.boxes[:, 2:] - objects.boxes[:, :2] + 1
    groups = group_by_class(sizes, objects.get_class_ids(dataset.classes), dataset.classes)
    return {
        name: BoxSizes(
            percentiles=np.percentile(np.sqrt(group.prod(axis=1)), SIZE_PERCENTILES),
            median_aspect_ratio=float(np.median(group[:, 0] / group[:, 1])),
        )
        for name, group in groups.items()
    }


def count_image_sizes(dataset: Dataset) -> list[tuple[tuple[int, int], int]]:
    """Return each (height, width) with its number of images, starting with the most common."""
    return Counter(example.size for example in dataset.examples).most_common()


def group_by_class(
    values: np.ndarray, class_ids: np.ndarray, classes: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return the rows of `values` for each class and for ALL_CLASSES, omitting empty groups.

    Args:
        values: (G, ...), with a row for each box.
        class_ids: (G,) integers, where `classes[0]` has id 1.
        classes: The class names, without the background.
    """
    order = np.argsort(class_ids, kind="stable")
    starts = np.searchsorted(class_ids[order], np.arange(len(classes)) + 1)
    groups = dict(zip(classes, np.split(values[order], starts)[1:])) | {ALL_CLASSES: values}
    return {name: group for name, group in groups.items() if len(group)}
