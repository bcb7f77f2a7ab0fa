"""Resizing, normalization and color augmentation of an image for a net's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from caffe_lite.backends.ops.image import InputImage
from caffe_lite.config import Config
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.limits import describe_invalid_shape
from caffe_lite.opencv_errors import translate_memory_errors

_LUMA_WEIGHTS = np.array([0.114, 0.587, 0.299])
"""The contribution of blue, green and red to the gray level."""


@dataclass(frozen=True, kw_only=True)
class PreprocessOptions:
    """The settings that turn an image into a net's input."""

    short_side: int
    """The target length of the shorter side, in pixels."""
    max_size: int
    """The limit on the longer side, which takes precedence over `short_side`."""
    pixel_means: np.ndarray
    """Three BGR values, or a mean image of shape (H, W, 3)."""
    pixel_stds: np.ndarray | float = 1
    size_multiple: int = 1
    """Each resized side is rounded down to a multiple of this, as PVANet requires."""
    matlab_rounding: bool = False
    """Whether sizes and boxes are scaled as in the MATLAB release of Faster R-CNN."""
    antialias: bool = False
    """Whether `downsample_image` precedes the bilinear resize."""

    @classmethod
    def for_training(cls, cfg: Config, short_side: int) -> Self:
        """Return the TRAIN options. `antialias` is off: the data loader downsamples and caches."""
        return cls(
            short_side=short_side,
            max_size=cfg.TRAIN.MAX_SIZE,
            pixel_means=cfg.PIXEL_MEANS,
            pixel_stds=cfg.PIXEL_STDS,
            size_multiple=cfg.TRAIN.SCALE_MULTIPLE_OF,
            matlab_rounding=cfg.MATLAB_BOXES,
        )

    @classmethod
    def for_testing(cls, cfg: Config, short_side: int) -> Self:
        """Return the TEST options."""
        return cls(
            short_side=short_side,
            max_size=cfg.TEST.MAX_SIZE,
            pixel_means=cfg.PIXEL_MEANS,
            pixel_stds=cfg.PIXEL_STDS,
            size_multiple=cfg.TEST.SCALE_MULTIPLE_OF,
            matlab_rounding=cfg.MATLAB_BOXES,
            antialias=cfg.ANTIALIAS,
        )


class ImageScaling(NamedTuple):
    """The mapping from an image's pixel coordinates to those of the net's input."""

    input_size: tuple[int, int]
    """The (height, width) of the resized image."""
    scale: float
    """The nominal scale factor, before the sides are rounded."""
    box_factors: np.ndarray
    """(4,) float64 factors for a box's x1, y1, x2, y2. They equal `corner_scales`, except with
    `matlab_rounding`, which maps the last pixel of the image to the last pixel of the input."""
    corner_scales: np.ndarray
    """(4,) float64 scales of x, y, x, y for `im_info`. They differ only with a `size_multiple`."""

    def include_downsampling(self, factor: int) -> Self:
        """Return the scaling from the original image, given this one from its downsampled copy."""
        return self._replace(
            scale=self.scale / factor,
            box_factors=self.box_factors / factor,
            corner_scales=self.corner_scales / factor,
        )

    def make_im_info(self, length: int = 3) -> np.ndarray:
        """Return the image's (1, length) float32 row of `im_info`."""
        return make_im_info(self.input_size, self.corner_scales, length)

    def make_matlab_im_info(self) -> np.ndarray:
        """Return the (1, 7) float64 row for a MATLAB RPN: height, width, 1, inverse box factors."""
        return np.array([[*self.input_size, 1, *1 / self.box_factors]])


def compute_scale_factor(size: Sequence[int], short_side: int, max_size: int) -> float:
    """Return py-faster-rcnn's scale factor for an image of `size` (height, width).

    The shorter side becomes `short_side`, unless the longer side would then exceed `max_size`.
    """
    scale = short_side / min(size)
    if np.round(scale * max(size)) > max_size:
        return max_size / max(size)
    return scale


def compute_scaling(image_size: Sequence[int], options: PreprocessOptions) -> ImageScaling:
    """Return the scaling of an image of `image_size` (height, width), without downsampling."""
    scale = compute_scale_factor(image_size, options.short_side, options.max_size)
    height, width = image_size
    input_height = _scale_length(height, scale, options)
    input_width = _scale_length(width, scale, options)

    if options.size_multiple > 1:
        corner_scales = np.array([input_width / width, input_height / height] * 2)
    else:
        corner_scales = np.full(4, scale)
    box_factors = corner_scales
    if options.matlab_rounding:
        x_factor = max(input_width - 1, 1) / max(width - 1, 1)
        y_factor = max(input_height - 1, 1) / max(height - 1, 1)
        box_factors = np.array([x_factor, y_factor] * 2)
    return ImageScaling((input_height, input_width), scale, box_factors, corner_scales)


def _scale_length(length: int, scale: float, options: PreprocessOptions) -> int:
    """Round down to a multiple (PVANet), halves up (MATLAB) or halves to even (OpenCV)."""
    multiple = options.size_multiple
    if multiple > 1:
        return max(math.floor(length * scale / multiple), 1) * multiple
    if options.matlab_rounding:
        return max(math.floor(length * scale + 0.5), 1)
    return max(round(length * scale), 1)


def make_im_info(size: Sequence[int], corner_scales: np.ndarray, length: int = 3) -> np.ndarray:
    """Return a (1, length) float32 row of `im_info`.

    Args:
        size: The (height, width) of the resized image, with which the row starts.
        corner_scales: (4,) scales of x, y, x, y.
        length: 3 for py-faster-rcnn's single scale. PVANet's Proposal layer takes 4, with the
            scales of y and x, and its other nets take 6, with all of `corner_scales`.
    """
    scales = {4: corner_scales[1:3], 6: corner_scales}.get(length, corner_scales[:1])
    return np.array([[*size, *scales]], np.float32)


@translate_memory_errors()
def downsample_image(image: np.ndarray, short_side: int, max_size: int) -> tuple[np.ndarray, int]:
    """Average blocks of pixels, by the largest integer factor that the net's input size allows.

    A bilinear resize alone would skip most pixels of a large photograph.

    Returns:
        image: (H / factor, W / factor, 3), uint8 if `image` is and otherwise float32.
        factor: The side of a block. If it is 1, `image` is returned as it is.
    """
    size = image.shape[:2]
    factor = min(int(1 / compute_scale_factor(size, short_side, max_size)), *size)
    if factor < 2:
        return image, 1
    if image.dtype != np.uint8:
        image = image.astype(np.float32)
    image = cv2.resize(image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA)
    return image, factor


@translate_memory_errors()
def preprocess_image(
    image: np.ndarray, options: PreprocessOptions, *, flipped: bool = False
) -> tuple[InputImage, ImageScaling]:
    """Do the host's part of preprocessing an (H, W, 3) BGR `image`.

    Returns:
        input_image: The pixels, which the device flips, centers and resizes.
        scaling: From the coordinates of `image` to those of the net's input.

    Raises:
        CaffeError: If the resized image would exceed the limit on a blob's size.
    """
    downsampling_factor = 1
    if options.antialias:
        image, downsampling_factor = downsample_image(image, options.short_side, options.max_size)
    height, width = image.shape[:2]
    scaling = compute_scaling((height, width), options)
    if error := describe_invalid_shape((*scaling.input_size, 3)):
        raise CaffeError(f"SCALES and MAX_SIZE are too large: the resized image's {error}")

    # MATLAB and PVANet stretch the image to the rounded size, whereas OpenCV keeps the scale.
    if options.matlab_rounding or options.size_multiple > 1:
        scale_factors = scaling.input_size[0] / height, scaling.input_size[1] / width
    else:
        scale_factors = max(scaling.scale, 1 / height), max(scaling.scale, 1 / width)
    pixels, channel_means = _normalize_pixels(image, options, flipped)
    input_image = InputImage(pixels, channel_means, scale_factors, flipped)
    return input_image, scaling.include_downsampling(downsampling_factor)


def _normalize_pixels(
    image: np.ndarray, options: PreprocessOptions, flipped: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels, and the (3,) channel means that the device still has to subtract."""
    means = np.asarray(options.pixel_means, np.float32)
    if means.size > 3:
        mean_image = cv2.resize(means, (image.shape[1], image.shape[0]))
        # The mean image is aligned with the net's input, so it must cancel the device's flip.
        image = image - (mean_image[:, ::-1] if flipped else mean_image)
        means = np.zeros(3, np.float32)
    if np.any(options.pixel_stds != 1):
        stds = np.asarray(options.pixel_stds, np.float32)
        image = image / stds
        means = means / stds
    return image, means.ravel()


@translate_memory_errors()
def jitter_colors(image: np.ndarray, strength: float, key: int) -> np.ndarray:
    """Return an (H, W, 3) BGR `image` with random brightness, contrast, saturation and tint.

    The first three are scaled by up to 1 + `strength` in either direction, and each channel by a
    quarter of that, as under another light source. Hue is kept, since it may distinguish classes.
    `key` seeds the random numbers.
    """
    rng = np.random.Generator(np.random.Philox(key=key))
    brightness, contrast, saturation, *tint = (1 + strength) ** rng.uniform(-1, 1, 6)
    channel_mixing = contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA_WEIGHTS)
    offsets = np.full((3, 1), (1 - contrast) * (cv2.mean(image)[:3] @ _LUMA_WEIGHTS))
    gains = brightness * np.array(tint)[:, None] ** 0.25
    return cv2.transform(image, gains * np.hstack([channel_mixing, offsets]))
