"""The conversion of a decoded image to a net's input."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from caffe_lite.backends.device import Array, Device, Shape


class InputImage(NamedTuple):
    """A decoded image, with the parameters of its preprocessing."""

    pixels: np.ndarray
    """(H, W, 3) uint8 or float, on the host."""
    pixel_means: np.ndarray
    """(3,) float32, on the host."""
    scale_factors: tuple[float, float]
    """The factors for the height and the width."""
    is_flipped: bool = False
    """Whether to mirror the image horizontally."""

    @property
    def resized_size(self) -> Shape:
        """The height and width after resizing, rounded as OpenCV rounds them."""
        height, width = self.pixels.shape[:2]
        y_factor, x_factor = self.scale_factors
        return round(height * y_factor), round(width * x_factor)


class ImageOps(Device):
    """Image preprocessing."""

    @abstractmethod
    def preprocess_image(self, image: InputImage, out: Array) -> None:
        """Flip `image`, subtract its means, and resize it as OpenCV's INTER_LINEAR does.

        `out` is (*image.resized_size, 3), optionally with a leading axis of length 1. This uploads
        the pixels, so it cannot be captured.
        """
