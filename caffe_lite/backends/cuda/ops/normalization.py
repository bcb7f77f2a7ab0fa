"""Local response normalization and softmax on a GPU."""

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.normalization import LrnParams


class CudaNormalizationOps(CudaDevice):
    """`NormalizationOps` through kernels/lrn.cu and kernels/loss.cu."""

    def lrn_forward(self, x: Array, params: LrnParams, base: Array, y: Array) -> None:
        self.kernels.launch_vectorized(
            "lrn_forward", y.size, x.shape[3], x, *x.shape[1:], *params, base, y
        )

    def lrn_backward(self, x: Array, params: LrnParams, base: Array, dy: Array, dx: Array) -> None:
        ratios = self.get_workspace("float32_map", x.shape)
        self.kernels.launch_vectorized(
            "compute_lrn_ratios", x.size, x.size, dy, base, params.beta, ratios
        )
        self.kernels.launch_vectorized(
            "lrn_backward",
            dx.size,
            x.shape[3],
            x,
            *x.shape[1:],
            params.pixel_radius,
            params.channel_radius,
            2 * params.alpha * params.beta,
            base,
            ratios,
            dx,
        )

    def softmax_forward(self, x: Array, y: Array) -> None:
        self.kernels.launch("softmax_forward", _count_positions(x), x, *x.shape[1:], y)

    def softmax_backward(self, y: Array, dy: Array, dx: Array) -> None:
        self.kernels.launch("softmax_backward", _count_positions(y), y, dy, *y.shape[1:], dx)


def _count_positions(scores: Array) -> int:
    """Return outer * inner for (outer, K, inner) scores, or 0 if K is 0."""
    return int(scores.size // max(scores.shape[1], 1))
