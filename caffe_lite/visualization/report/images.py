"""Embedded JPEG images, and the layout of the boxes and labels over them.

Labels are SVG text, not pixels, so that names in any writing system can be read.
"""

import base64
from typing import NamedTuple

import cv2
import numpy as np

from caffe_lite.visualization.report.error_analysis import LabeledBox, stack_boxes

_FULL_FRAME_WIDTH = 540
_FULL_FRAME_HEIGHT_RANGE = 100, 480
_CROP_FRAME_SIZE = 280, 210
_CROP_CONTEXT = 1.7
"""The size of a crop, relative to the extent of its boxes."""
_MIN_CROP_SCALE = 0.3
"""The minimum number of image pixels per frame unit, which limits the zoom on a small box."""

_MAX_PIXELS_PER_UNIT = 1.4  # slightly finer than the frame, for high-density screens
_MAX_BYTES_PER_UNIT = 0.33  # of the frame's area; this bounds the size of the report
_JPEG_QUALITY = 78

_MAX_BOXES = 500
_LABEL_HEIGHT = 15  # these two follow the font size in the style sheet
_CHARACTER_WIDTH = 7.5


class Overlay(NamedTuple):
    """A box in the coordinates of its frame."""

    status: str
    text: str
    x: float
    y: float
    width: float
    height: float
    label_position: tuple[float, float] | None
    """None if every position would cover another label. The text is then only a tooltip."""


class FramedImage:
    """An image, or a crop of it, centered in an SVG frame.

    Args:
        image: (H, W, 3) uint8 BGR.
        focus_boxes: The boxes to crop around, or None to show the complete image.

    Attributes:
        width: The frame's width.
        height: The frame's height.
        data_url: The JPEG data.
    """

    def __init__(self, image: np.ndarray, focus_boxes: list[LabeledBox] | None = None) -> None:
        # Sizes and points are (x, y) arrays.
        size = np.array(image.shape[1::-1])
        if focus_boxes:
            frame_size = np.array(_CROP_FRAME_SIZE)
            origin, size = _select_crop(size, stack_boxes(focus_boxes), frame_size)
        else:
            height = np.clip(_FULL_FRAME_WIDTH * size[1] // size[0], *_FULL_FRAME_HEIGHT_RANGE)
            frame_size = np.array([_FULL_FRAME_WIDTH, height])
            origin = np.zeros(2, int)
        self._scale = float((frame_size / size).min())
        margin = (frame_size - size * self._scale) / 2
        self._box_offset = np.tile(margin - origin * self._scale, 2)
        self.width, self.height = frame_size.tolist()
        self.data_url = _encode_data_url(
            image[origin[1] : origin[1] + size[1], origin[0] : origin[0] + size[0]],
            scale=min(_MAX_PIXELS_PER_UNIT * self._scale, 1),
            max_bytes=frame_size.prod() * _MAX_BYTES_PER_UNIT,
        )

    def lay_out_boxes(self, boxes: list[LabeledBox]) -> list[Overlay]:
        """Map `boxes` into the frame, and position each label where it covers no earlier one."""
        overlays = []
        label_boxes = np.empty((0, 4))
        for box, text, status in boxes[:_MAX_BOXES]:
            x1, y1, x2, y2 = np.add(box, (0, 0, 1, 1)) * self._scale + self._box_offset
            label_width = _CHARACTER_WIDTH * len(text)
            label_x = max(min(x1, self.width - label_width), 2)
            baselines = [y1 - 4, y2 + _LABEL_HEIGHT - 2, y1 + _LABEL_HEIGHT]  # above, below, inside
            label_position = None
            for baseline in np.clip(baselines, _LABEL_HEIGHT, self.height - 4):
                label_box = np.array(
                    [label_x, baseline - _LABEL_HEIGHT, label_x + label_width, baseline]
                )
                if not _intersects_any(label_box, label_boxes):
                    label_boxes = np.vstack([label_boxes, label_box])
                    label_position = label_x, baseline
                    break
            overlays.append(
                Overlay(status, text, x1, y1, max(x2 - x1, 1), max(y2 - y1, 1), label_position)
            )
        return overlays


def _intersects_any(box: np.ndarray, boxes: np.ndarray) -> bool:
    return bool(((boxes[:, :2] < box[2:]) & (box[:2] < boxes[:, 2:])).all(1).any())


def _select_crop(
    image_size: np.ndarray, boxes: np.ndarray, frame_size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the origin and the size of a crop that shows `boxes` with their surroundings."""
    corners = boxes.reshape(-1, 2)
    top_left = corners.min(0)
    bottom_right = corners.max(0)
    scale = max(_CROP_CONTEXT * ((bottom_right - top_left) / frame_size).max(), _MIN_CROP_SCALE)
    size = np.minimum(frame_size * scale, image_size).astype(int)
    origin = np.clip((top_left + bottom_right - size) / 2, 0, image_size - size).astype(int)
    return origin, size


def _encode_data_url(image: np.ndarray, scale: float, max_bytes: float) -> str:
    """Encode `image` at `scale`, or at a smaller scale if its JPEG would exceed `max_bytes`."""
    while True:
        width, height = (max(round(size * scale), 1) for size in image.shape[1::-1])
        resized = cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
        _, jpeg = cv2.imencode(".jpg", resized, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])
        if jpeg.size <= max_bytes:
            return f"data:image/jpeg;base64,{base64.b64encode(jpeg.tobytes()).decode()}"
        scale *= 0.85
