"""2-D convolution and its gradients."""

from abc import abstractmethod
from typing import NamedTuple

from caffe_lite.backends.device import Array, Device
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue
from caffe_lite.backends.weight_cache import WeightCache


class Window(NamedTuple):
    """The geometry of a sliding window, in pixels. The padding applies to both ends of an axis."""

    kernel_h: int
    kernel_w: int
    stride_h: int = 1
    stride_w: int = 1
    pad_h: int = 0
    pad_w: int = 0
    dilation_h: int = 1
    dilation_w: int = 1


class ConvolutionOps(Device):
    """Grouped, dilated convolution with K filters. The shapes imply the number of groups."""

    @abstractmethod
    def conv_forward(
        self,
        x: Array,
        filters: WeightCache,
        window: Window,
        y: Array,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> None:
        """Compute y = epilogue(conv(x, filters)).

        Args:
            x: An (N, H, W, C) activation.
            filters: (K, C / groups, kernel_h, kernel_w), Caffe's layout.
            window: The kernel size, stride, padding and dilation.
            y: An (N, OH, OW, K) activation.
            epilogue: With (K,) arrays.
        """

    @abstractmethod
    def conv_backward_data(
        self, dy: Array, filters: WeightCache, window: Window, dx: Array
    ) -> None:
        """Compute the (N, H, W, C) dx from the (N, OH, OW, K) dy. Both are activations.

        This is also the forward pass of a deconvolution.
        """

    @abstractmethod
    def conv_backward_filter(
        self, x: Array, dy: Array, window: Window, dw: Array, accumulate: bool
    ) -> None:
        """Compute the filters' gradient from the activations x (N, H, W, C) and dy (N, OH, OW, K).

        dw is (K, C / groups, kernel_h, kernel_w) float32.
        """
