"""Result files in the formats that the Pascal VOC devkit and pycocotools read."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caffe_lite.datasets.dataset import CocoFile, Dataset, Example
from caffe_lite.evaluation.coco import convert_to_coco_boxes
from caffe_lite.evaluation.detection_table import DetectionTable
from caffe_lite.fileio.paths import escape_file_name
from caffe_lite.fileio.writing import write_atomically, write_file
from caffe_lite.structures.class_matching import find_case_variants, match_classes
from caffe_lite.structures.detections import Detection, DetectionArray


def list_voc_result_paths(directory: Path, dataset: Dataset, classes: Sequence[str]) -> list[Path]:
    """Return the path of each class's VOC result file.

    Names that differ only in case get the class id appended, since file systems may ignore case.
    """
    case_variants = find_case_variants(classes)
    names = [
        f"{name}_{class_id}" if name in case_variants else name
        for class_id, name in enumerate(classes, 1)
    ]
    return [directory / escape_file_name(f"comp4_det_{dataset.split}_{name}.txt") for name in names]


def write_voc_results(directory: Path, dataset: Dataset, table: DetectionTable) -> None:
    """Write a file per class, with lines of an image id, a score and a box counted from 1."""
    paths = list_voc_result_paths(directory, dataset, table.classes)
    for path, rows in zip(paths, table.split_by_class(np.arange(len(table)), len(paths))):
        columns = table.image_indices[rows], table.scores[rows], *(table.boxes[rows] + 1).T
        lines = (
            f"{dataset.examples[index].id} {score:.3f} {x1:.1f} {y1:.1f} {x2:.1f} {y2:.1f}\n"
            for index, score, x1, y1, x2, y2 in zip(*(column.tolist() for column in columns))
        )
        # An id comes from a file name, whose bytes need not be UTF-8.
        write_file(path, "".join(lines).encode(errors="surrogateescape"))


def get_coco_result_path(directory: Path, examples: Sequence[Example]) -> Path | None:
    """Return the path of COCO's result file, or None unless `examples` share one COCO file."""
    coco_file = _find_coco_file(examples)
    if not coco_file:
        return None
    image_set = re.sub(r"^(instances|image_info)_", "", coco_file.path.stem)
    return directory / f"detections_{image_set}_results.json"


def write_coco_results(
    directory: Path, examples: Sequence[Example], detections: Sequence[Sequence[Detection]]
) -> Path | None:
    """Write COCO's result file, with the image and category ids of the annotation file.

    Detections whose label is not a category of that file are omitted.

    Returns:
        The file's path. If `examples` do not share one COCO file, nothing is written, and the
        result is None.
    """
    path = get_coco_result_path(directory, examples)
    if not path:
        return None
    images = [example.coco for example in examples if example.coco]
    arrays = [DetectionArray.from_detections(per_image) for per_image in detections]
    category_ids = _map_labels_to_category_ids(arrays, images[0].file)
    # One image is serialized at a time, since all of them at once would take gigabytes.
    with write_atomically(path) as partial_path, partial_path.open("w") as file:
        file.write("[")
        separator = ""
        for image, array in zip(images, arrays, strict=True):
            bboxes = convert_to_coco_boxes(array.rows).tolist()
            records = [
                {
                    "image_id": image.id,
                    "category_id": category_ids[label],
                    "bbox": bbox,
                    "score": score,
                }
                for label, bbox, score in zip(array.labels, bboxes, array.rows[:, 4].tolist())
                if label in category_ids
            ]
            if records:
                file.write(separator + json.dumps(records)[1:-1])
                separator = ", "
        file.write("]")
    return path


def _find_coco_file(examples: Sequence[Example]) -> CocoFile | None:
    coco_files = {example.coco.file if example.coco else None for example in examples}
    return coco_files.pop() if len(coco_files) == 1 else None


def _map_labels_to_category_ids(
    arrays: Sequence[DetectionArray], coco_file: CocoFile
) -> dict[str, object]:
    labels = list({label: None for array in arrays for label in array.labels})
    category_ids = list(coco_file.categories)
    indices = match_classes(coco_file.categories.values(), labels)
    return {label: category_ids[index] for label, index in zip(labels, indices) if index >= 0}
