"""Copies, transposes and elementwise operations on a GPU."""

from caffe_lite.backends.cuda.device import CudaDevice
from caffe_lite.backends.cuda.launcher import count_chunks
from caffe_lite.backends.device import Array
from caffe_lite.backends.ops.epilogue import NO_EPILOGUE, Epilogue

_ROWS_PER_CHUNK = 256
_VECTORS_PER_SUM_BLOCK = 8


class CudaElementwiseOps(CudaDevice):
    """`ElementwiseOps` through kernels/elementwise.cu."""

    def copy(self, source: Array, out: Array) -> None:
        if source.size == out.size:
            self.kernels.launch_vectorized("copy", out.size, out.size, source, out)
        else:
            width = out.shape[-1]
            self.kernels.launch_vectorized(
                "copy_resized_rows", out.size, width, source, source.shape[-1], width, out
            )

    def transpose(self, source: Array, out: Array, accumulate: bool = False) -> None:
        _, row_count, column_count = source.shape
        has_vector_loads = self.kernels.choose_lane_count(column_count, source, out) > 1
        kernel_name = "transpose_vector_loads" if has_vector_loads else "transpose_vector_stores"
        row_length = column_count if has_vector_loads else row_count
        self.kernels.launch_vectorized(
            kernel_name, out.size, row_length, source, row_count, column_count, accumulate, out
        )

    def add(self, a: Array, b: Array, out: Array, epilogue: Epilogue = NO_EPILOGUE) -> None:
        self.kernels.launch_vectorized("add", out.size, out.size, a, b, out)
        if epilogue.has_affine:
            self.apply_epilogue(out, epilogue, out)
        elif epilogue.has_relu:
            self.apply_relu_mask(out, out, out, 0)

    def apply_epilogue(self, x: Array, epilogue: Epilogue, out: Array) -> None:
        channel_count = x.shape[-1]
        self.kernels.launch_vectorized(
            "apply_epilogue",
            x.size,
            channel_count,
            x,
            channel_count,
            epilogue.scale,
            epilogue.bias_array,
            epilogue.has_relu,
            out,
        )

    def sum_columns(self, matrix: Array, out: Array, accumulate: bool) -> None:
        column_count = len(out)
        chunk_count = max(count_chunks(len(matrix), _ROWS_PER_CHUNK), 1)
        is_last_level = chunk_count == 1
        sums = out if is_last_level else self.empty((chunk_count, column_count))
        lane_count = self.kernels.choose_lane_count(column_count, matrix)
        blocks_per_chunk = count_chunks(column_count, _VECTORS_PER_SUM_BLOCK * lane_count)
        self.kernels.launch_blocks(
            "sum_row_chunks",
            chunk_count * blocks_per_chunk,
            lane_count,
            matrix,
            *matrix.shape,
            _ROWS_PER_CHUNK,
            accumulate and is_last_level,
            sums,
        )
        if not is_last_level:
            self.sum_columns(sums, out, accumulate)

    def apply_relu_mask(
        self, mask_source: Array, x: Array, out: Array, negative_slope: float
    ) -> None:
        self.kernels.launch_vectorized(
            "apply_relu_mask", x.size, x.size, mask_source, x, negative_slope, out
        )

    def apply_dropout(
        self, x: Array, out: Array, rng_key: Array, ratio: float, scale: float
    ) -> None:
        self.kernels.launch("apply_dropout", x.size, x, rng_key, ratio, scale, out)
