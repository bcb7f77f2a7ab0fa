"""The reader of Label Studio's native JSON export."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from caffe_lite.datasets.annotation import (
    Annotation,
    AnnotationFormat,
    Label,
    LabelingTool,
    describe_object,
)
from caffe_lite.datasets.readers.base import AnnotationFile, AnnotationReader, ReaderContext
from caffe_lite.datasets.readers.json_documents import parse_name, report_invalid_entries
from caffe_lite.datasets.readers.values import (
    enclose_points,
    enclose_rotated_box,
    parse_flag,
    parse_number,
    parse_stated_size,
)
from caffe_lite.errors import CaffeError

_Region = dict[str, Any]
"""The merged fields of the results that describe one shape. Coordinates are percentages."""


class LabelStudioReader(AnnotationReader):
    """One JSON file for many images, with a task for each."""

    format = AnnotationFormat("Label Studio JSON")
    suffixes = (".json",)

    def matches_file(self, file: AnnotationFile, context: ReaderContext) -> bool:
        match file.json:
            case [{"data": dict(), "annotations": list()}, *_]:
                return True
        return False

    def read_annotations(self, file: AnnotationFile, context: ReaderContext) -> list[Annotation]:
        with report_invalid_entries(file.path):
            annotations = [self._read_task(file.path, task) for task in file.json]
        return [annotation for annotation in annotations if annotation]

    def _read_task(self, path: Path, task: dict[str, Any]) -> Annotation | None:
        """Return the task's last completed annotation, or None if it is skipped or unfinished."""
        completed = [
            attempt
            for attempt in task["annotations"]
            if not parse_flag(attempt.get("was_cancelled"))
        ]
        if not completed:
            return None
        url = task["data"].get("image") or next(iter(task["data"].values()), "")
        annotation = Annotation(
            path,
            self.format,
            image_name=unquote(url.strip()).rpartition("?d=")[2],
            is_relative=True,
            tool=LabelingTool.LABEL_STUDIO,
        )
        regions = _collect_regions(completed[-1]["result"])
        if regions:
            annotation.stated_size = parse_stated_size(
                regions[0].get("original_height"), regions[0].get("original_width")
            )
        annotation.read_objects(partial(_parse_label, annotation.stated_size), regions)
        return annotation


def _collect_regions(results: list[dict[str, Any]]) -> list[_Region]:
    # A region's shape and its label may be two results with one id.
    merged: dict[Any, _Region] = defaultdict(dict)
    for index, result in enumerate(results):
        value = result.get("value") or {}
        merged[result.get("id") or index, value.get("x"), value.get("y")] |= result | value
    regions = [region for region in merged.values() if region.keys() & {"x", "points", "rle"}]
    # Beside boxes, keypoints are landmarks of the objects. Alone, they are objects without a box.
    return [region for region in regions if not _is_keypoint(region)] or regions


def _is_keypoint(region: _Region) -> bool:
    return "x" in region and not region.keys() & {"height", "radiusX"}


def _parse_label(image_size: tuple[int, int] | None, index: int, region: _Region) -> Label:
    names = [value[0] for key, value in region.items() if key.endswith("labels") and value]
    if not names:
        raise CaffeError(f"object {index + 1} has no label")
    name = parse_name(names[0])
    description = describe_object(index, name)
    if image_size is None:
        raise CaffeError(f"{description} has no original_width and original_height")
    percentages = _enclose_region(region, description)
    lengths = image_size[::-1] * 2
    corners = [percentage * length / 100 for percentage, length in zip(percentages, lengths)]
    degrees = parse_number(region.get("rotation") or 0, f"{description}: rotation")
    return Label(name, enclose_rotated_box(corners, degrees, pivot=corners[:2]))


def _enclose_region(region: _Region, description: str) -> list[float]:
    if region.get("points"):
        return enclose_points(region["points"], description)
    if "height" not in region:
        raise CaffeError(f"{description} is neither a rectangle nor a polygon")
    keys = ("x", "y", "width", "height")
    x, y, width, height = (parse_number(region.get(key), f"{description}: {key}") for key in keys)
    return [x, y, x + width, y + height]
