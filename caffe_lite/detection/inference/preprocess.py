"""Conversion of a caller's image into a test net's inputs."""

import math
import os
from typing import NamedTuple

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.backends.ops.image import InputImage
from caffe_lite.config import Config
from caffe_lite.detection.inference.image_arrays import convert_array_to_bgr
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.imaging.codecs import read_image
from caffe_lite.imaging.intensity import PER_IMAGE_RANGE, PixelRange
from caffe_lite.imaging.transforms import ImageScaling, PreprocessOptions, preprocess_image
from caffe_lite.runtime.graph import Value
from caffe_lite.runtime.net import Net


class PyramidLevel(NamedTuple):
    """An image at one of TEST.SCALES."""

    image_input: InputImage
    scaling: ImageScaling


class PreprocessedImage(NamedTuple):
    """An image that is ready for a forward pass."""

    pixels: np.ndarray
    """The (H, W, 3) BGR image at its original size."""
    levels: list[PyramidLevel]
    proposals: np.ndarray | None = None
    """(R, 4) float32 boxes in the original image, for a net without an RPN."""

    @property
    def input_sizes(self) -> list[Shape]:
        """The (height, width) of each level. Images can share a batch if these are equal."""
        return [level.scaling.input_size for level in self.levels]


def load_bgr_image(
    image: PathLike | np.ndarray, pixel_range: PixelRange = PER_IMAGE_RANGE
) -> np.ndarray:
    """Return (H, W, 3) BGR pixels from 0 to 255 for an image file or an array."""
    if isinstance(image, str | os.PathLike):
        return read_image(image, pixel_range)
    if not isinstance(image, np.ndarray):
        raise CaffeError(f"an image is a path or a BGR NumPy array, not {type(image).__name__}")
    return convert_array_to_bgr(image, pixel_range)


def build_pyramid(pixels: np.ndarray, cfg: Config, has_rpn: bool) -> list[PyramidLevel]:
    """Return the (H, W, 3) BGR `pixels` at each of TEST.SCALES. A net with an RPN takes one."""
    if has_rpn and len(cfg.TEST.SCALES) > 1:
        raise CaffeError(
            "TEST.SCALES must hold one scale for a net with an RPN; image pyramids are for Fast "
            "R-CNN on given proposals"
        )
    return [
        PyramidLevel(*preprocess_image(pixels, PreprocessOptions.for_testing(cfg, short_side)))
        for short_side in cfg.TEST.SCALES
    ]


def get_im_info_length(net: Net, im_info: Value) -> int:
    """Return the number of values per image in `im_info`, which may lack a batch axis."""
    shape = net.blobs[im_info.name].shape
    row_length = math.prod(shape[1:])
    return row_length if row_length >= 3 else math.prod(shape)


def set_input(net: Net, value: Value, array: np.ndarray) -> None:
    """Resize the blob of `value` to `array`, and copy `array` into it."""
    blob = net.blobs[value.name]
    blob.resize(array.shape)
    blob.values.assign(array)
