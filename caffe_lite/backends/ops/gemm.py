"""Matrix multiplication."""

from abc import abstractmethod

from caffe_lite.backends.device import Array, Device
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue


class GemmOps(Device):
    """The general matrix product."""

    @abstractmethod
    def matmul(
        self,
        a: Array,
        b: Array,
        out: Array,
        accumulate: bool = False,
        epilogue: Epilogue = NO_EPILOGUE,
    ) -> None:
        """Compute out = epilogue(a @ b), for two matrices or two stacks of B matrices.

        Args:
            a: (M, K) or (B, M, K) in `compute_dtype`. It may be a strided or transposed view.
            b: (K, N) or (B, K, N), likewise.
            out: An (M, N) or (B, M, N) activation. It may be a strided view.
            accumulate: Whether to add the product to `out`, before the epilogue.
            epilogue: With (N,) arrays. Unless it is the identity, `out` is one contiguous matrix.
        """
