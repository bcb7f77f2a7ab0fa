"""The reader of COCO JSON, including the variants that labeling tools export."""

from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from caffe_lite.datasets.annotation import (
    Annotation,
    AnnotationFormat,
    Label,
    LabelingTool,
    describe_object,
)
from caffe_lite.datasets.dataset import CocoFile, CocoImage, Objects
from caffe_lite.datasets.label_options import find_label_options
from caffe_lite.datasets.readers.base import AnnotationFile, AnnotationReader, ReaderContext
from caffe_lite.datasets.readers.json_documents import (
    MASK_SEGMENTATION,
    parse_name,
    report_invalid_entries,
)
from caffe_lite.datasets.readers.values import (
    enclose_rotated_box,
    parse_cvat_rotation,
    parse_flag,
    parse_number,
    parse_stated_size,
)
from caffe_lite.errors import CaffeError

_Record = dict[str, Any]
"""An element of the file's "annotations", which describes one object."""


class CocoReader(AnnotationReader):
    """One JSON file for many images, with lists of images, categories and annotations."""

    format = AnnotationFormat("COCO JSON")
    suffixes = (".json",)
    ignored_prefixes = ("captions_", "person_keypoints_", "panoptic_", "stuff_")

    def matches_file(self, file: AnnotationFile, context: ReaderContext) -> bool:
        match file.json:
            case {"images": list(), "categories": _} | {"images": list(), "annotations": _}:
                return True
        return False

    def read_annotations(self, file: AnnotationFile, context: ReaderContext) -> list[Annotation]:
        with report_invalid_entries(file.path):
            return self._read_images(file.path, file.json)

    def _read_images(self, path: Path, content: dict[str, Any]) -> list[Annotation]:
        categories = _name_categories(content["categories"])
        names_by_id = {_normalize_id(key): name for key, name in categories.items()}
        classes = _list_classes(content["categories"], names_by_id)
        all_records = content.get("annotations") or []
        _clear_instance_crowd_flags(path, all_records)
        records_by_image = defaultdict(list)
        for record in all_records:
            records_by_image[_normalize_id(record["image_id"])].append(record)
        coco_file = CocoFile(path, [image["id"] for image in content["images"]], categories)
        image_ids = set(map(_normalize_id, coco_file.image_ids))
        if len(image_ids) < len(coco_file.image_ids):
            raise CaffeError(f"{path}: two images have the same id, so their boxes are ambiguous")

        tool = _identify_tool(content)
        annotations = []
        for image in content["images"]:
            annotation = Annotation(
                path,
                self.format,
                image_name=str(image["file_name"]).strip(),
                stated_size=parse_stated_size(image.get("height"), image.get("width")),
                declared_classes=classes,
                tool=tool,
            )
            records = records_by_image.get(_normalize_id(image["id"]), [])
            if "annotations" in content:  # The official test sets have none.
                annotation.read_objects(partial(_parse_label, names_by_id), records)
            bboxes = _collect_bboxes(records, annotation.objects) if annotation.objects else None
            annotation.coco = CocoImage(coco_file, image["id"], annotation.objects, bboxes)
            annotations.append(annotation)
        # These match no image, and so are reported as missing.
        for image_id in sorted(records_by_image.keys() - image_ids):
            annotations.append(Annotation(path, self.format, f"image_id {image_id}"))
        return annotations


def _normalize_id(value: Any) -> str:
    """Return one key for 7, "7" and 7.0. A table with an empty cell exports its ids as floats."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _name_categories(categories: list[dict[str, Any]]) -> dict[Any, str]:
    """Return the names by id. Equal names under different supercategories get those as suffixes."""
    names_and_parents = {}
    for category in categories:
        if name := parse_name(category["name"]):
            names_and_parents[category["id"]] = name, parse_name(category.get("supercategory"))
    # In Roboflow's files, the category under the supercategory "none" may share a class's name.
    parent_counts = Counter(
        name
        for name, parent in set(names_and_parents.values())
        if parent.lower() not in ("", "none")
    )
    return {
        category_id: f"{name} ({parent})" if parent_counts[name] > 1 and parent else name
        for category_id, (name, parent) in names_and_parents.items()
    }


def _list_classes(categories: list[dict[str, Any]], names_by_id: dict[str, str]) -> list[str]:
    """Return the names without the background, and without the supercategories Roboflow lists."""
    excluded_names = {category.get("supercategory") for category in categories}
    excluded_names |= {"background", "__background__"}
    return [name for name in names_by_id.values() if name not in excluded_names]


def _identify_tool(content: dict[str, Any]) -> LabelingTool | None:
    info = content.get("info")
    if isinstance(info, dict) and info.get("contributor") == "Label Studio":
        return LabelingTool.LABEL_STUDIO
    records = content.get("annotations")
    return LabelingTool.CVAT if records and all(map(_is_from_cvat, records)) else None


def _is_from_cvat(record: _Record) -> bool:
    return "occluded" in _get_attributes(record)


def _get_attributes(record: _Record) -> dict[str, Any]:
    attributes = record.get("attributes")
    return attributes if isinstance(attributes, dict) else {}


def _clear_instance_crowd_flags(path: Path, records: list[_Record]) -> None:
    """Clear `iscrowd` where it only says that an object's segmentation is a run-length mask."""
    crowds = [
        record for record in records if record.get("iscrowd") and parse_flag(record["iscrowd"])
    ]
    if not crowds:
        return
    meaning = find_label_options(path.parent).iscrowd
    if meaning == "crowd":
        return
    for record in crowds:
        is_mask = record.get("segmentation") == MASK_SEGMENTATION
        is_instance = is_mask and (_is_from_cvat(record) or len(crowds) == len(records))
        if is_instance or meaning == "object":
            record["iscrowd"] = 0


def _get_rotation(record: _Record) -> float:
    """Return CVAT's rotation of a `bbox`. The `bbox` of a segmentation already encloses it."""
    if "attributes" not in record or record.get("segmentation"):
        return 0
    return parse_cvat_rotation(_get_attributes(record).get("rotation", 0))


def _parse_label(names_by_id: dict[str, str], index: int, record: _Record) -> Label:
    category_id = record.get("category_id")
    name = names_by_id.get(_normalize_id(category_id))
    if not name:
        raise CaffeError(f"object {index + 1}: no named category has the id {category_id}")
    description = describe_object(index, name)
    bbox = record.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise CaffeError(f"{description} needs a bbox of [x, y, width, height]")
    x, y, width, height = map(parse_number, bbox, [f"{description}: each bbox value"] * 4)
    try:
        area = parse_number(record.get("area"), "area")
    except CaffeError:  # Some tools omit the area or leave it empty.
        area = abs(width * height)
    corners = enclose_rotated_box([x, y, x + width, y + height], _get_rotation(record))
    return Label(name, corners, crowd=parse_flag(record.get("iscrowd")), area=area)


def _collect_bboxes(records: list[_Record], objects: Objects) -> np.ndarray:
    """Return the (G, 4) `bbox` values, with each rotated one replaced by its enclosing box."""
    bboxes = np.array([record["bbox"] for record in records], float).reshape(-1, 4)
    rotated_indices = [index for index, record in enumerate(records) if _get_rotation(record)]
    if rotated_indices:
        x1, y1, x2, y2 = objects.boxes[rotated_indices].T
        bboxes[rotated_indices] = np.column_stack([x1, y1, x2 - x1 + 1, y2 - y1 + 1])
    return bboxes
