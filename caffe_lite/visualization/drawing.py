"""Labeled boxes drawn on images."""

import colorsys
import functools
from collections.abc import Sequence

import cv2
import numpy as np

from caffe_lite.structures.detections import Detection

FONT = cv2.FONT_HERSHEY_SIMPLEX

_HUE_STEP = 0.618  # the golden ratio, which keeps the hues of nearby class ids far apart
_BLACK = (0, 0, 0)


def draw_detections(image: np.ndarray, detections: Sequence[Detection]) -> np.ndarray:
    """Return a copy of `image`, (H, W, 3) uint8 BGR, with higher-scoring detections on top."""
    annotated_image = image.copy()
    draw_boxes(annotated_image, sorted(detections, key=lambda detection: detection.score))
    return annotated_image


def draw_boxes(
    image: np.ndarray, detections: Sequence[Detection], *, show_scores: bool = True
) -> None:
    """Draw `detections` in order on `image`, (H, W, 3) uint8 BGR, in place.

    A label that the font cannot render is replaced by `#` and the class id.
    """
    zoom = max(max(image.shape[:2]) / 800, 0.7)
    line_width = max(round(2 * zoom), 1)
    font_scale = 0.5 * zoom
    font_thickness = max(line_width // 2, 1)
    for detection in detections:
        x1, y1, x2, y2 = map(round, detection.box)
        cv2.rectangle(image, (x1, y1), (x2, y2), _get_class_color(detection.class_id), line_width)
    # Labels come after all outlines, so that no outline crosses a label.
    for detection in detections:
        can_render = all(map(_has_glyph, detection.label))
        text = detection.label if can_render else f"#{detection.class_id}"
        if show_scores:
            text += f" {detection.score:.2f}"
        (width, height), descent = cv2.getTextSize(text, FONT, font_scale, font_thickness)
        x = max(min(round(detection.box[0]), image.shape[1] - width), 0)
        baseline = max(round(detection.box[1]) - descent, height)
        color = _get_class_color(detection.class_id)
        cv2.rectangle(
            image, (x, baseline - height), (x + width, baseline + descent), color, cv2.FILLED
        )
        cv2.putText(
            image, text, (x, baseline), FONT, font_scale, _BLACK, font_thickness, cv2.LINE_AA
        )


@functools.cache
def _has_glyph(character: str) -> bool:
    """Return whether OpenCV draws `character` as something other than question marks.

    The font of OpenCV 4 has only ASCII, and that of OpenCV 5 lacks CJK.
    """
    if character.isascii():
        return True
    if "\ud800" <= character <= "\udfff":  # OpenCV crashes on a lone surrogate
        return False
    placeholders = "?", "?" * len(character.encode())
    return _render_text(character) not in map(_render_text, placeholders)


def _render_text(text: str) -> bytes:
    return cv2.putText(np.zeros((48, 128), np.uint8), text, (8, 32), FONT, 1, [255]).tobytes()


def _get_class_color(class_id: int) -> list[float]:
    return [255 * channel for channel in colorsys.hsv_to_rgb(class_id * _HUE_STEP % 1, 0.7, 1)]
