"""Max and average pooling."""

from abc import abstractmethod

from caffe_lite.backends.device import Array, Device
from caffe_lite.backends.ops.convolution import Window


class PoolingOps(Device):
    """Pooling over a sliding window, without dilation."""

    @abstractmethod
    def pool_forward(self, x: Array, window: Window, is_average: bool, y: Array) -> None:
        """Pool the (N, H, W, C) activation x into the (N, OH, OW, C) activation y.

        An average counts the padding, as in Caffe. The maximum of an empty window is 0.
        """

    @abstractmethod
    def pool_backward(
        self, x: Array, window: Window, is_average: bool, y: Array, dy: Array, dx: Array
    ) -> None:
        """Compute the (N, H, W, C) dx from the (N, OH, OW, C) dy and the forward pass's x and y.

        All four are activations. The first maximum in row-major order receives the gradient.
        """
