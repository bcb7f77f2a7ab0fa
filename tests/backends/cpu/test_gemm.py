"""The CPU's GEMM with a sparse left operand."""

import numpy as np
import pytest

from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.cpu import gemm
from caffe_lite.backends.ops.epilogue import Activation, Epilogue

from support.nets import assert_close


@pytest.fixture
def ops():
    with get_cpu_ops().activate():
        yield get_cpu_ops()


def make_operands(row_count, depth, column_count, density):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((row_count, depth), np.float32)
    b = rng.standard_normal((depth, column_count), np.float32)
    return a * (rng.random(a.shape) < density), b


@pytest.mark.parametrize(
    ("a_order", "b_order"),
    [("C", "F"), ("C", "C"), ("F", "C")],
    ids=["forward", "data gradient", "weight gradient"],
)
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(
    ("sizes", "density"), [((64, 64, 1024), 0.25), ((67, 391, 1099), 0.1), ((70, 256, 1025), 0)]
)
def test_multiply_if_sparse_matches_dense_result(ops, a_order, b_order, accumulate, sizes, density):
    a, b = make_operands(*sizes, density)
    a = np.asarray(a, order=a_order)
    b = np.asarray(b, order=b_order)
    out = np.ones((len(a), b.shape[1]), np.float32)
    assert ops.gemm.multiply_if_sparse(a, b, out, accumulate)
    assert_close(out, a.astype(float) @ b + (1 if accumulate else 0), 2e-6)


def test_multiply_if_sparse_declines_dense_operand(ops):
    a, b = make_operands(64, 64, 1024, density=0.9)
    assert not ops.gemm.multiply_if_sparse(a, b, np.empty((64, 1024), np.float32), accumulate=False)


def test_sparse_matmul_gives_identical_results_for_equal_rows(ops):
    a, b = make_operands(70, 300, 1024, density=0.2)
    a[69] = a[0]
    out = np.empty((70, 1024), np.float32)
    ops.matmul(a, b, out)
    np.testing.assert_array_equal(out[69], out[0])


def test_sparse_matmul_propagates_nan_to_its_row_only(ops):
    a, b = make_operands(70, 300, 1024, density=0.2)
    a[5, 299] = np.nan
    out = np.empty((70, 1024), np.float32)
    ops.matmul(a, b, out)
    assert np.isnan(out[5]).all()
    assert not np.isnan(np.delete(out, 5, axis=0)).any()


@pytest.mark.parametrize(("row_count", "depth", "column_count"), [(97, 700, 50), (40, 131, 513)])
def test_multiply_packed_gives_same_bits_with_sparse_and_dense_kernels(
    ops, row_count, depth, column_count, monkeypatch
):
    a, b = make_operands(row_count, depth, column_count, density=0.4)
    scale, bias = b[:2]
    packed = ops.empty(gemm.get_packed_shape(1, depth, column_count))
    ops.gemm.pack_matrices(b[None], packed)

    def multiply_with_guard_column(is_sparse):
        monkeypatch.setattr(gemm, "_is_sparse_faster", lambda *_: is_sparse)
        out = np.full((1, row_count, column_count + 1), 7, np.float32)
        epilogue = Epilogue(scale, bias, Activation.RELU)
        ops.gemm.multiply_packed(a[None], packed, epilogue, out[..., :-1])
        return out[0]

    sparse_result = multiply_with_guard_column(is_sparse=True)
    np.testing.assert_array_equal(sparse_result, multiply_with_guard_column(is_sparse=False))
    np.testing.assert_array_equal(sparse_result[:, -1], 7)
    assert_close(sparse_result[:, :-1], np.maximum(a.astype(float) @ b * scale + bias, 0), 2e-6)
