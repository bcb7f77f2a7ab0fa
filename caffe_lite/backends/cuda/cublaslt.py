"""GEMM through cuBLASLt, with the bias and ReLU fused into the same kernel."""

import weakref
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.device import FLOAT32, Array

MAX_CACHED_PLANS = 1024
_CUDA_R_32F = 0
_CUDA_R_16BF = 14
_CUBLAS_COMPUTE_32F = 68
_CUBLAS_COMPUTE_32F_FAST_TF32 = 77
_MAX_ALIGNMENT = 256
# cuBLASLt takes alpha and beta as host pointers.
_ONE = np.ones(1, np.float32)
_ZERO = np.zeros(1, np.float32)


class _MatrixLayout(NamedTuple):
    """An array as cuBLAS sees it: column-major, so that a row-major array appears transposed."""

    data_type: int
    row_count: int
    column_count: int
    leading_dimension: int
    is_row_major: bool
    batch_count: int
    batch_stride: int
    alignment: int

    @classmethod
    def from_array(cls, array: Array) -> "_MatrixLayout":
        """Describe a (M, N) or (B, M, N) array that is contiguous along one of its last axes."""
        is_batched = array.ndim == 3
        height, width = array.shape[-2:]
        strides = [stride // array.itemsize for stride in array.strides]
        # The stride of an axis of length 1 is arbitrary.
        is_row_major = strides[-1] == 1 or width == 1
        row_count, column_count = (width, height) if is_row_major else (height, width)
        column_stride = strides[-2] if is_row_major else strides[-1]
        address_bits = array.data.ptr | _MAX_ALIGNMENT | (array.strides[0] if is_batched else 0)
        return cls(
            data_type=_CUDA_R_32F if array.dtype == FLOAT32 else _CUDA_R_16BF,
            row_count=row_count,
            column_count=column_count,
            leading_dimension=column_stride if column_count > 1 else row_count,
            is_row_major=is_row_major,
            batch_count=len(array) if is_batched else 1,
            batch_stride=strides[0] if is_batched else 0,
            alignment=address_bits & -address_bits,
        )


class _Plan:
    """The descriptors of one GEMM, which are destroyed with this object, and its algorithm."""

    descriptor: int
    layout_handles: list[int]
    heuristic_result: Any


class CublasLt:
    """A cuBLASLt handle, with a cache of plans."""

    def __init__(self, library: Any, device: CudaDevice) -> None:
        self._lt = library
        self._device = device
        self._handle = library.create()
        self._get_plan = lru_cache(MAX_CACHED_PLANS)(self._make_plan)
        self.version = str(library.get_version())

    def run_gemm(
        self,
        a: Array,
        b: Array,
        out: Array,
        *,
        accumulate: bool,
        bias: Array | None = None,
        has_relu: bool = False,
    ) -> bool:
        """Compute a @ b + bias, then ReLU if `has_relu`. Each matrix may have a batch axis.

        Args:
            a: (M, K).
            b: (K, N), of a's dtype.
            out: (M, N), row-major, of that dtype or float32.
            accumulate: Add to `out` instead of overwriting it.
            bias: (N,), of out's dtype.
            has_relu: Apply ReLU.

        Returns:
            False, with nothing written, if cuBLASLt has no kernel for this GEMM.
        """
        # In column-major terms this computes out.T = b.T @ a.T, so b is cuBLAS's first operand.
        layouts = [_MatrixLayout.from_array(array) for array in (b, a, out)]
        plan = self._get_plan(*layouts, bias is not None, has_relu)
        if plan is None:
            return False
        if bias is not None:
            self._set_bias_pointer(plan, bias.data.ptr)
        b_layout, a_layout, out_layout = plan.layout_handles
        beta = _ONE if accumulate else _ZERO
        workspace = self._device.get_library_workspace()
        self._lt.matmul(
            self._handle,
            plan.descriptor,
            _ONE.ctypes.data,
            b.data.ptr,
            b_layout,
            a.data.ptr,
            a_layout,
            beta.ctypes.data,
            out.data.ptr,
            out_layout,
            out.data.ptr,
            out_layout,
            plan.heuristic_result.ptr,  # The algorithm is the structure's first member.
            workspace.data.ptr,
            workspace.nbytes,
            self._device.stream_pointer,
        )
        return True

    def _make_plan(
        self,
        first: _MatrixLayout,
        second: _MatrixLayout,
        out: _MatrixLayout,
        has_bias: bool,
        has_relu: bool,
    ) -> _Plan | None:
        lt = self._lt
        plan = _Plan()
        is_tf32 = self._device.precision == "tf32"
        compute_type = _CUBLAS_COMPUTE_32F_FAST_TF32 if is_tf32 else _CUBLAS_COMPUTE_32F
        plan.descriptor = lt.matmul_desc_create(compute_type, _CUDA_R_32F)
        weakref.finalize(plan, lt.matmul_desc_destroy, plan.descriptor)
        plan.layout_handles = [self._create_layout(plan, layout) for layout in (first, second, out)]

        if has_bias:
            epilogue = lt.Epilogue.RELU_BIAS if has_relu else lt.Epilogue.BIAS
        else:
            epilogue = lt.Epilogue.RELU if has_relu else lt.Epilogue.DEFAULT
        for attribute, value in (
            (lt.MatmulDescAttribute.TRANSA, np.int32(not first.is_row_major)),
            (lt.MatmulDescAttribute.TRANSB, np.int32(not second.is_row_major)),
            (lt.MatmulDescAttribute.EPILOGUE, np.uint32(epilogue)),
        ):
            _set_attribute(lt.matmul_desc_set_attribute, plan.descriptor, attribute, value)
        workspace = self._device.get_library_workspace()
        if has_bias:
            # The heuristic needs a pointer that is aligned as every bias will be.
            self._set_bias_pointer(plan, workspace.data.ptr)

        preference = lt.matmul_preference_create()
        weakref.finalize(plan, lt.matmul_preference_destroy, preference)
        attributes = lt.MatmulPreferenceAttribute
        for attribute, limit in (
            (attributes.MAX_WORKSPACE_BYTES, np.uint64(workspace.nbytes)),
            # Partial sums stay in float32, and are added in a fixed order.
            (attributes.REDUCTION_SCHEME_MASK, np.uint32(lt.ReductionScheme.COMPUTE_TYPE)),
            (attributes.MIN_ALIGNMENT_A_BYTES, np.uint32(first.alignment)),
            (attributes.MIN_ALIGNMENT_B_BYTES, np.uint32(second.alignment)),
            (attributes.MIN_ALIGNMENT_C_BYTES, np.uint32(out.alignment)),
            (attributes.MIN_ALIGNMENT_D_BYTES, np.uint32(out.alignment)),
        ):
            _set_attribute(lt.matmul_preference_set_attribute, preference, attribute, limit)

        plan.heuristic_result = lt.MatmulHeuristicResult(1)
        result_count = np.zeros(1, np.int32)
        try:
            lt.matmul_algo_get_heuristic(
                self._handle,
                plan.descriptor,
                *plan.layout_handles,
                plan.layout_handles[-1],
                preference,
                1,
                plan.heuristic_result.ptr,
                result_count.ctypes.data,
            )
        except lt.cuBLASLtError:
            return None
        return plan if result_count[0] else None

    def _create_layout(self, plan: _Plan, layout: _MatrixLayout) -> int:
        lt = self._lt
        handle: int = lt.matrix_layout_create(
            layout.data_type, layout.row_count, layout.column_count, layout.leading_dimension
        )
        weakref.finalize(plan, lt.matrix_layout_destroy, handle)
        for attribute, value in (
            (lt.MatrixLayoutAttribute.BATCH_COUNT, np.int32(layout.batch_count)),
            (lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, np.int64(layout.batch_stride)),
        ):
            _set_attribute(lt.matrix_layout_set_attribute, handle, attribute, value)
        return handle

    def _set_bias_pointer(self, plan: _Plan, address: int) -> None:
        attribute = self._lt.MatmulDescAttribute.BIAS_POINTER
        setter = self._lt.matmul_desc_set_attribute
        _set_attribute(setter, plan.descriptor, attribute, np.uint64(address))


def _set_attribute(setter: Any, handle: int, attribute: int, value: np.generic) -> None:
    buffer = np.array(value)
    setter(handle, attribute, buffer.ctypes.data, buffer.nbytes)
