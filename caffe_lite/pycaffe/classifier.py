"""pycaffe's Classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.schema import TEST
from caffe_lite.pycaffe import io
from caffe_lite.runtime.net import Net

_CROPS_PER_IMAGE = 10
_CENTER_CROP_INDEX = 4


class Classifier(Net):
    """A net that resizes, crops and preprocesses images, and returns their class scores.

    `image_dims` is the (H, W) to which images are resized before cropping, by default the input's.
    The other options configure the `io.Transformer`.
    """

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        image_dims: Sequence[int] | None = None,
        mean: np.ndarray | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        input_name = self.inputs[0]
        input_shape = self.blobs[input_name].shape
        self.crop_dims: Any = np.array(input_shape[2:])
        self.image_dims: Any = self.crop_dims if image_dims is None else image_dims
        self.transformer = io.Transformer({input_name: input_shape})
        self.transformer.set_transpose(input_name, (2, 0, 1))
        if mean is not None:
            self.transformer.set_mean(input_name, mean)
        if input_scale is not None:
            self.transformer.set_input_scale(input_name, input_scale)
        if raw_scale is not None:
            self.transformer.set_raw_scale(input_name, raw_scale)
        if channel_swap is not None:
            self.transformer.set_channel_swap(input_name, channel_swap)

    def predict(self, inputs: Sequence[np.ndarray], oversample: bool = True) -> np.ndarray:
        """Return the (N, K) scores of N images of shape (H, W, C).

        With `oversample`, they are the mean over the crops of `io.oversample`. Otherwise they are
        those of the center crop.
        """
        resized = [io.resize_image(image, self.image_dims) for image in inputs]
        crops = io.oversample(resized, self.crop_dims)
        if not oversample:
            crops = crops[_CENTER_CROP_INDEX::_CROPS_PER_IMAGE]
        input_name = self.inputs[0]
        batch: Any = {input_name: [self.transformer.preprocess(input_name, crop) for crop in crops]}
        scores = self.forward_all(**batch)[self.outputs[0]]
        return scores.reshape(len(resized), _CROPS_PER_IMAGE, -1).mean(1) if oversample else scores
