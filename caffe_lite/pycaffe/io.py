"""pycaffe's `caffe.io`. Its images are (H, W, C) floats from 0 to 1, in RGB order.

The functions and their parameters keep pycaffe's names.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from caffe_lite.errors import CaffeError, format_suggestion
from caffe_lite.fileio.paths import PathLike
from caffe_lite.imaging.codecs import read_image
from caffe_lite.proto import caffe_pb2 as caffe_pb2  # Scripts use `caffe.io.caffe_pb2`.
from caffe_lite.proto.blobs import convert_blob_proto
from caffe_lite.proto.schema import BlobProto, get_message_class

_BlobProtoVector = get_message_class("caffe.BlobProtoVector")
_Datum = get_message_class("caffe.Datum")
_LUMINANCE_WEIGHTS = [[0.2125], [0.7154], [0.0721]]
"""Those of scikit-image, with which pycaffe reads images."""


def blobproto_to_array(blob: Any, return_diff: bool = False) -> np.ndarray:
    """Return the data, or the diff, of a BlobProto message as a float64 array."""
    values = convert_blob_proto(blob, "BlobProto").astype(float)
    return np.reshape(blob.diff or blob.double_diff, values.shape) if return_diff else values


def array_to_blobproto(arr: np.ndarray, diff: np.ndarray | None = None) -> Any:
    """Return a BlobProto message with the data `arr` and the optional `diff`."""
    diff_values = [] if diff is None else np.ravel(diff).tolist()
    return BlobProto(shape={"dim": arr.shape}, data=np.ravel(arr).tolist(), diff=diff_values)


def arraylist_to_blobprotovector_str(arraylist: Sequence[np.ndarray]) -> bytes:
    """Serialize arrays as a BlobProtoVector message."""
    return bytes(_BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString())


def blobprotovector_str_to_arraylist(content: bytes) -> list[np.ndarray]:
    """Return the arrays of a serialized BlobProtoVector message."""
    return [blobproto_to_array(blob) for blob in _BlobProtoVector.FromString(content).blobs]


def array_to_datum(arr: np.ndarray, label: int | None = None) -> Any:
    """Return a Datum message for a (C, H, W) array. Only uint8 values are stored as bytes."""
    if arr.ndim != 3:
        raise ValueError(f"a Datum holds (channels, height, width), not shape {arr.shape}")
    channel_count, height, width = arr.shape
    datum = _Datum(channels=channel_count, height=height, width=width, label=label)
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        datum.float_data.extend(arr.ravel().tolist())
    return datum


def datum_to_array(datum: Any) -> np.ndarray:
    """Return the (C, H, W) uint8 or float64 array of a Datum message."""
    flat = np.frombuffer(datum.data, np.uint8).copy() if datum.data else np.array(datum.float_data)
    return flat.reshape(datum.channels, datum.height, datum.width)


def load_image(filename: PathLike, color: bool = True) -> np.ndarray:
    """Read an image as float32 (H, W, 3) in RGB order, or without `color` as (H, W, 1)."""
    rgb = np.ascontiguousarray(read_image(filename)[..., ::-1]) / 255
    return np.asarray(rgb if color else rgb @ _LUMINANCE_WEIGHTS, np.float32)


def resize_image(im: np.ndarray, new_dims: Sequence[int], interp_order: int = 1) -> np.ndarray:
    """Resize an (H, W, C) image to the height and width `new_dims`, and return float32.

    As in pycaffe with scikit-image 0.15, an image of 1 or 3 channels is blurred before it shrinks.
    """
    image = np.asarray(im, float)
    shrink_factors = np.divide(im.shape[:2], new_dims[:2])
    zoom_factors = 1 / shrink_factors
    if im.shape[-1] not in (1, 3):
        return np.asarray(ndimage.zoom(image, (*zoom_factors, 1), order=interp_order), np.float32)
    sigmas = np.maximum(shrink_factors - 1, 0) / 2
    blurred = ndimage.gaussian_filter(image, (*sigmas, 0), mode="mirror")
    channels = [
        ndimage.zoom(channel, zoom_factors, order=interp_order, mode="mirror", grid_mode=True)
        for channel in np.moveaxis(blurred, 2, 0)
    ]
    return np.dstack(channels).clip(im.min(), im.max()).astype(np.float32)


def oversample(images: Sequence[np.ndarray], crop_dims: Sequence[int]) -> np.ndarray:
    """Return ten crops of each of N equally large images, as float32 (10N, H, W, C).

    The crops, of height and width `crop_dims`, are the four corners and the center, followed by
    their mirror images.
    """
    height, width = crop_dims
    max_y, max_x = np.subtract(images[0].shape[:2], crop_dims)
    origins = [(0, 0), (0, max_x), (max_y, 0), (max_y, max_x), (max_y // 2, max_x // 2)]
    crops = [
        image[y : y + height, x : x + width][:, ::direction]
        for image in images
        for direction in (1, -1)
        for y, x in origins
    ]
    return np.array(crops, np.float32)


class Transformer:
    """The conversion of images into a net's inputs.

    `inputs` maps each input's name to its (N, C, H, W). Each method's `in_` is one of those names.
    """

    def __init__(self, inputs: Mapping[str, Sequence[int]]) -> None:
        self.inputs = inputs
        self.transpose: dict[str, Sequence[int]] = {}
        self.channel_swap: dict[str, Sequence[int]] = {}
        self.raw_scale: dict[str, float] = {}
        self.mean: dict[str, np.ndarray] = {}
        self.input_scale: dict[str, float] = {}

    def preprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Convert an (H, W, C) image into one float32 row of the input.

        The steps are, in order: resize, transpose, swap the channels, multiply by `raw_scale`,
        subtract the mean and multiply by `input_scale`.
        """
        input_size = self._get_row_shape(in_)[1:]
        result = np.array(data, np.float32)
        if result.shape[:2] != input_size:
            result = resize_image(result, input_size)
        result = result.transpose(self.transpose.get(in_, range(result.ndim)))
        if in_ in self.channel_swap:
            result = result[list(self.channel_swap[in_])]
        result *= self.raw_scale.get(in_, 1)
        result -= self.mean.get(in_, 0)
        result *= self.input_scale.get(in_, 1)
        return result

    def deprocess(self, in_: str, data: np.ndarray) -> np.ndarray:
        """Invert `preprocess`, except for the resizing, and drop the axes of size 1."""
        self._check_input(in_)
        result = np.array(data).squeeze()
        result /= self.input_scale.get(in_, 1)
        mean = np.asarray(self.mean.get(in_, 0))
        result += mean.reshape(mean.shape[-result.ndim :])  # A gray image has no channel axis now.
        result /= self.raw_scale.get(in_, 1)
        if in_ in self.channel_swap:
            result = result[np.argsort(self.channel_swap[in_])]
        if in_ in self.transpose and result.ndim == len(self.transpose[in_]):
            result = result.transpose(np.argsort(self.transpose[in_]))
        return result

    def set_transpose(self, in_: str, order: Sequence[int]) -> None:
        """Set the order of the axes, such as (2, 0, 1) for (H, W, C) to (C, H, W)."""
        _check_order(order, len(self._get_row_shape(in_)), "axes")
        self.transpose[in_] = order

    def set_channel_swap(self, in_: str, order: Sequence[int]) -> None:
        """Set the order of the channels, such as (2, 1, 0) for RGB to BGR."""
        _check_order(order, self._get_row_shape(in_)[0], "channels")
        self.channel_swap[in_] = order

    def set_raw_scale(self, in_: str, scale: float) -> None:
        """Set the factor that is applied before the mean is subtracted."""
        self._check_input(in_)
        self.raw_scale[in_] = scale

    def set_input_scale(self, in_: str, scale: float) -> None:
        """Set the factor that is applied after the mean is subtracted."""
        self._check_input(in_)
        self.input_scale[in_] = scale

    def set_mean(self, in_: str, mean: np.ndarray) -> None:
        """Set the mean: (C,) channel means, or a (C, H, W) image, which is resized to the input."""
        shape = self._get_row_shape(in_)
        mean = np.asarray(mean)
        mean_image = mean.reshape(-1, 1, 1) if mean.ndim == 1 else np.array(mean, ndmin=3)
        if mean_image.ndim != 3 or len(mean_image) != shape[0]:
            raise ValueError(f"a mean of shape {mean.shape} does not fit an input of shape {shape}")
        if mean.ndim > 1 and mean_image.shape != shape:
            mean_image = resize_image(mean_image.transpose(1, 2, 0), shape[1:]).transpose(2, 0, 1)
        self.mean[in_] = mean_image

    def _check_input(self, name: str) -> None:
        if name not in self.inputs:
            hint = format_suggestion(name, self.inputs)
            raise CaffeError(f"'{name}' is not among the inputs.{hint}")

    def _get_row_shape(self, name: str) -> tuple[int, ...]:
        self._check_input(name)
        return tuple(self.inputs[name][1:])


def _check_order(order: Sequence[int], count: int, noun: str) -> None:
    if len(order) != count:
        raise CaffeError(f"the order {tuple(order)} must name the input's {count} {noun}")
