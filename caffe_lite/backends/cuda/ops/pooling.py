"""Max and average pooling on a GPU."""

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.convolution import Window


class CudaPoolingOps(CudaDevice):
    """`PoolingOps` through kernels/pooling.cu."""

    def pool_forward(self, x: Array, window: Window, is_average: bool, y: Array) -> None:
        geometry = _get_geometry(x, window, y)
        self.kernels.launch_vectorized(
            "pool_forward", y.size, x.shape[3], x, *geometry, is_average, y
        )

    def pool_backward(
        self, x: Array, window: Window, is_average: bool, y: Array, dy: Array, dx: Array
    ) -> None:
        geometry = _get_geometry(x, window, y)
        self.kernels.launch_vectorized(
            "pool_backward", dx.size, x.shape[3], x, *geometry, is_average, dy, dx
        )


def _get_geometry(x: Array, window: Window, y: Array) -> tuple[int, ...]:
    """Return the input's H, W and C, the kernel size, stride and padding, and the output size."""
    return *x.shape[1:], *window[:6], *y.shape[1:3]
