"""The CPU backend, composed of its families of operations."""

import numpy as np

from caffe_lite.backends.cpu.boxes import CpuBoxOps
from caffe_lite.backends.cpu.convolution import CpuConvolutionOps
from caffe_lite.backends.cpu.elementwise import CpuElementwiseOps
from caffe_lite.backends.cpu.loss import CpuLossOps
from caffe_lite.backends.cpu.normalization import CpuNormalizationOps
from caffe_lite.backends.cpu.optimizer import CpuOptimizerOps
from caffe_lite.backends.cpu.pooling import CpuPoolingOps
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.image import InputImage
from caffe_lite.opencv_errors import translate_memory_errors


class CpuOps(
    CpuElementwiseOps,
    CpuPoolingOps,
    CpuNormalizationOps,
    CpuLossOps,
    CpuOptimizerOps,
    CpuBoxOps,
    CpuConvolutionOps,
):
    """Every operation on the CPU, in float32."""

    @translate_memory_errors()
    def preprocess_image(self, image: InputImage, out: Array) -> None:
        import cv2  # It is slow to import, and a net without image inputs never needs it.

        pixels = cv2.flip(image.pixels, 1) if image.is_flipped else image.pixels
        # NumPy vectorizes the subtraction of a full row of means, but not of a single pixel.
        row_of_means = np.tile(image.pixel_means, pixels.shape[1])
        centered = np.subtract(pixels.reshape(len(pixels), -1), row_of_means, dtype=np.float32)
        # Given factors rather than a size, OpenCV maps coordinates by exactly 1 / factor.
        y_factor, x_factor = image.scale_factors
        out[...] = cv2.resize(centered.reshape(pixels.shape), None, fx=x_factor, fy=y_factor)
