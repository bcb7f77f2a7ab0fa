"""Loading a batch of images into a net's input blob."""

from collections.abc import Sequence

from caffe_lite.backends.ops.image import InputImage
from caffe_lite.runtime.blob import Blob


def load_images(blob: Blob, images: Sequence[InputImage]) -> None:
    """Resize `blob` to (N, 3, H, W) and preprocess `images` into it, on the device.

    H and W are the largest resized height and width. As in py-faster-rcnn, a smaller image is at
    the top left, and is padded with zeros.
    """
    max_height = max(image.resized_size[0] for image in images)
    max_width = max(image.resized_size[1] for image in images)
    blob.resize((len(images), 3, max_height, max_width))
    ops = blob.values.ops
    batch = blob.values.write()
    for index, image in enumerate(images):
        out = batch[index : index + 1]
        height, width = image.resized_size
        if (height, width) == (max_height, max_width):
            ops.preprocess_image(image, out)
        else:
            unpadded = ops.empty((1, height, width, 3))
            ops.preprocess_image(image, unpadded)
            out.fill(0)
            out[:, :height, :width] = unpadded
