"""GEMM on a GPU: through cuBLASLt where it has a kernel, else through CuPy."""

from caffe_lite.backends.cuda.cublaslt import CublasLt
from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.device import FLOAT32, Array
from caffe_lite.backends.ops.elementwise import ElementwiseOps
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue
from caffe_lite.backends.weight_cache import WeightCache


def is_fusible(epilogue: Epilogue) -> bool:
    """Return whether cuDNN and cuBLASLt can apply `epilogue`: no scale, and any bias cached."""
    return epilogue.scale is None and isinstance(epilogue.bias, WeightCache | None)


def get_fused_bias(epilogue: Epilogue, out: Array) -> Array | None:
    """Return a fusible epilogue's (C,) bias in the dtype of `out`, as the libraries need it."""
    return epilogue.bias.get_as_dtype(out.dtype) if epilogue.bias else None


class CudaGemmOps(CudaDevice, ElementwiseOps):
    """`GemmOps` on a GPU."""

    cublaslt: CublasLt | None = None

    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        accumulate: bool = False,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> None:
        if (
            self.cublaslt
            and a.size
            and b.size
            and not epilogue.is_identity
            and is_fusible(epilogue)
        ):
            bias = get_fused_bias(epilogue, out)
            if self.cublaslt.run_gemm(
                a, b, out, accumulate=accumulate, bias=bias, has_relu=epilogue.has_relu
            ):
                return
        self._run_gemm(a, b, out, accumulate)
        self.apply_epilogue_in_place(out, epilogue)

    def _run_gemm(self, a: Array, b: Array, out: Array, accumulate: bool) -> None:
        if out.ndim == 3 and len(out) == 1:
            self._run_gemm(a[0], b[0], out[0], accumulate)
        elif not a.size or not b.size:
            if not accumulate:
                out.fill(0)
        elif not (self.cublaslt and self.cublaslt.run_gemm(a, b, out, accumulate=accumulate)):
            self.require_not_capturing()  # CuPy raises if its cuBLAS calls are captured.
            product = self.xp.matmul(
                a.astype(FLOAT32, copy=False),
                b.astype(FLOAT32, copy=False),
                out=self.get_workspace("gemm_output", out.shape),
            )
            if accumulate:
                product += out.astype(FLOAT32, copy=False)
            out[...] = product
