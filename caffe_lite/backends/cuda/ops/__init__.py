"""`Ops` on a GPU, one module per family. A call launches kernels and never waits for them."""

from typing import Any

from caffe_lite.backends.cuda.ops.boxes import CudaBoxOps
from caffe_lite.backends.cuda.ops.convolution import CudaConvolutionOps
from caffe_lite.backends.cuda.ops.elementwise import CudaElementwiseOps
from caffe_lite.backends.cuda.ops.image import CudaImageOps
from caffe_lite.backends.cuda.ops.loss import CudaLossOps
from caffe_lite.backends.cuda.ops.normalization import CudaNormalizationOps
from caffe_lite.backends.cuda.ops.optimizer import CudaOptimizerOps
from caffe_lite.backends.cuda.ops.pooling import CudaPoolingOps
from caffe_lite.backends.cuda.ops.roi import CudaRoiOps


class CudaOps(
    CudaBoxOps,
    CudaConvolutionOps,
    CudaElementwiseOps,
    CudaImageOps,
    CudaLossOps,
    CudaNormalizationOps,
    CudaOptimizerOps,
    CudaPoolingOps,
    CudaRoiOps,
):
    """All operations on one GPU."""

    fast_paths: dict[str, Any]
    """The `FastPathStatus` of each fast path, which `open_gpu` sets."""
