"""Compositing of an image with an alpha channel over a uniform background."""

import cv2
import numpy as np

_BACKGROUND_LEVELS = (255, 0, 128)
"""Candidate gray levels in order of preference. Viewers and labeling tools usually show white."""
_MIN_EDGE_CONTRAST = 48
_MAX_HIDDEN_FRACTION = 0.02


def compute_opacity(alpha: np.ndarray) -> np.ndarray | None:
    """Return (H, W) `alpha` as float32 from 0 to 1, or None if it is constant.

    A constant alpha carries no information, and some programs write 0 where they mean opaque.
    """
    if alpha.dtype != np.uint8:
        with np.errstate(all="ignore"):
            alpha = np.nan_to_num(alpha.astype(np.float32)).clip(min=0)
    if alpha.min() == alpha.max():
        return None
    return alpha / np.float32(255 if alpha.dtype == np.uint8 else alpha.max())


def composite_on_background(colors: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    """Blend `colors` over white, or over black or gray if white would hide their outline.

    Args:
        colors: (H, W, 3) uint8.
        opacity: (H, W) float32, from 0 to 1.
    """
    background = np.full_like(colors, _choose_background_level(colors, opacity))
    return cv2.blendLinear(colors, background, opacity, 1 - opacity)


def _choose_background_level(colors: np.ndarray, opacity: np.ndarray) -> int:
    """Return the first level against which nearly all of the foreground's outline is visible."""
    touches_background = cv2.erode(opacity, np.ones((3, 3), np.uint8)) < 0.5
    weights = opacity * touches_background
    if not weights.any():  # The image is nearly opaque everywhere.
        return _BACKGROUND_LEVELS[0]

    def measure_hidden_fraction(level: int) -> float:
        bounds = (np.full(3, level + sign * _MIN_EDGE_CONTRAST, float) for sign in (-1, 1))
        hidden_weight = cv2.mean(weights * (cv2.inRange(colors, *bounds) > 0))[0]
        return hidden_weight / cv2.mean(weights)[0]

    fractions = {}
    for level in _BACKGROUND_LEVELS:
        fractions[level] = measure_hidden_fraction(level)
        if fractions[level] <= _MAX_HIDDEN_FRACTION:
            break
    return min(fractions, key=fractions.__getitem__)
