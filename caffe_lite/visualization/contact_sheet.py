"""A grid of a dataset's images, with their boxes as training will see them."""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.datasets.issues import IssueType
from caffe_lite.imaging.prefetch import prefetch
from caffe_lite.structures.detections import Detection
from caffe_lite.visualization.drawing import FONT, draw_boxes

_LINE_HEIGHT = 18
_CAPTION_HEIGHT = 2 * _LINE_HEIGHT
_IMAGE_HEIGHT = 320
_TILE_HEIGHT = _CAPTION_HEIGHT + _IMAGE_HEIGHT
_TILE_WIDTH = 400
_TILE_GAP = 4
_MAX_CAPTION_LENGTH = 50

_COLUMN_COUNT = 5
_MIN_TILES = 20
_MAX_ISSUE_TILES = 15
_MAX_TILES = 200

_BACKGROUND_COLOR = (40, 40, 40)
_CAPTION_COLOR = (235, 235, 235)
_ISSUE_COLOR = (170, 170, 255)


def draw_contact_sheet(dataset: Dataset) -> np.ndarray:
    """Draw the images of `select_examples` as one (H, W, 3) uint8 BGR image."""
    selection = select_examples(dataset)
    image_futures = prefetch(example.image_path for example, _ in selection)
    column_count = min(len(selection), _COLUMN_COUNT)
    row_count = math.ceil(len(selection) / column_count)
    sheet_shape = row_count, _TILE_HEIGHT, column_count, _TILE_WIDTH, 3
    sheet = np.full(sheet_shape, _BACKGROUND_COLOR, np.uint8)
    for index, ((example, note), image_future) in enumerate(zip(selection, image_futures)):
        row, column = divmod(index, column_count)
        sheet[row, :, column] = _draw_tile(example, image_future.result(), note, dataset.classes)
    return sheet.reshape(-1, column_count * _TILE_WIDTH, 3)


def select_examples(dataset: Dataset) -> list[tuple[Example, str]]:
    """Select images with issues, then one image per class, then evenly spaced ones.

    Returns:
        Pairs of an example and the title of its issue, which is empty if it has none.
    """
    examples = {example.image_path: example for example in dataset.examples}
    notes = _select_issue_images(dataset)

    covered_class_ids: set[int] = set()
    for path in [*notes, *examples]:
        objects = examples[path].objects
        class_ids = set(objects.get_class_ids(dataset.classes).tolist() if objects else ())
        if not class_ids <= covered_class_ids and len(notes) < _MAX_TILES:
            covered_class_ids |= class_ids
            notes.setdefault(path, "")

    other_paths = [path for path in examples if path not in notes]
    tiles_left_in_row = -len(notes) % _COLUMN_COUNT
    extra_count = min(max(_MIN_TILES - len(notes), tiles_left_in_row), len(other_paths))
    for index in range(extra_count):
        notes[other_paths[index * len(other_paths) // extra_count]] = ""
    return [(examples[path], note) for path, note in notes.items()]


def _select_issue_images(dataset: Dataset) -> dict[Path, str]:
    """Take images from the issue types in turn, so that a frequent type does not hide the rest."""
    usable_paths = {example.image_path for example in dataset.examples}
    paths_by_type: dict[IssueType, list[Path]] = {issue_type: [] for issue_type in IssueType}
    for issue in dataset.issues:
        if issue.image_path and issue.image_path in usable_paths:
            paths_by_type[issue.type].append(issue.image_path)
    notes: dict[Path, str] = {}
    for index in range(_MAX_ISSUE_TILES):
        for issue_type, paths in paths_by_type.items():
            if index < len(paths) and len(notes) < _MAX_ISSUE_TILES:
                notes.setdefault(paths[index], issue_type.description)
    return notes


def _draw_tile(
    example: Example, image: np.ndarray, note: str, classes: Sequence[str]
) -> np.ndarray:
    scale = min(
        (_IMAGE_HEIGHT - _TILE_GAP) / image.shape[0], (_TILE_WIDTH - _TILE_GAP) / image.shape[1]
    )
    height, width = (max(round(size * scale), 1) for size in image.shape[:2])
    tile = np.full((_TILE_HEIGHT, _TILE_WIDTH, 3), _BACKGROUND_COLOR, np.uint8)
    image_area = tile[_CAPTION_HEIGHT:]
    image_area[:height, :width] = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
    if objects := example.objects:
        boxes = ((objects.boxes + np.array([0, 0, 1, 1])) * scale).tolist()
        class_ids = objects.get_class_ids(classes).tolist()
        detections = [
            Detection(name, class_id, 1, box)
            for name, class_id, box in zip(objects.names, class_ids, boxes)
        ]
        draw_boxes(image_area, detections, show_scores=False)
    file_name = "/".join(example.image_path.parts[-2:]).encode("ascii", "replace").decode()
    lines = [(note, _ISSUE_COLOR), (file_name[-_MAX_CAPTION_LENGTH:], _CAPTION_COLOR)]
    for line_number, (text, color) in enumerate(lines, 1):
        origin = 0, line_number * _LINE_HEIGHT - 4
        cv2.putText(tile, text, origin, FONT, 0.42, color, 1, cv2.LINE_AA)
    return tile
