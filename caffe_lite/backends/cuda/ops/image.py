"""Image preprocessing on a GPU."""

import numpy as np

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.device import FLOAT32, Array
from caffe_lite.backends.ops.image import InputImage


class CudaImageOps(CudaDevice):
    """`ImageOps` through kernels/image.cu."""

    def preprocess_image(self, image: InputImage, out: Array) -> None:
        is_uint8 = image.pixels.dtype == np.uint8
        pixels = self.get_workspace("image", image.pixels.shape, np.uint8 if is_uint8 else FLOAT32)
        self.upload(image.pixels, pixels)
        height, width = pixels.shape[:2]
        _, out_width = image.resized_size
        # OpenCV copies an image whose size stays the same, whatever the scale factors.
        is_resized = image.resized_size != (height, width)
        step_y, step_x = (1 / factor if is_resized else 1 for factor in image.scale_factors)
        self.kernels.launch(
            "preprocess_image",
            out.size // 3,
            pixels if is_uint8 else None,
            None if is_uint8 else pixels,
            height,
            width,
            image.is_flipped,
            *image.pixel_means,
            step_y,
            step_x,
            out_width,
            out,
        )
