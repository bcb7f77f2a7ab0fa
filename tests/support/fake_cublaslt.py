"""nvmath's cuBLASLt bindings, for a machine without the driver that they require.

The descriptors are the real library's, created through ctypes. The heuristic is replaced, and so is
the GEMM, which is computed from the attributes that the library reports for those descriptors.
"""

import ctypes
import functools
import inspect
from types import SimpleNamespace

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib
from ml_dtypes import bfloat16
from nvmath import CudaDataType
from nvmath.bindings import cublas, cublasLt

from support import fake_driver as driver

_library = ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)
_TYPES = {CudaDataType.CUDA_R_32F: np.float32, CudaDataType.CUDA_R_16BF: bfloat16}
_ATTRIBUTE_ENUMS = {
    "matmul_desc": cublasLt.MatmulDescAttribute,
    "matrix_layout": cublasLt.MatrixLayoutAttribute,
    "matmul_preference": cublasLt.MatmulPreferenceAttribute,
}
_ALGORITHM_ID = 0xC0FFEE
_preferences = {}


def _call_library(name, *arguments):
    function = getattr(_library, "cublasLt" + name.title().replace("_", ""))
    assert function(*map(ctypes.c_int64, arguments)) == 0, name


def _create_object(object_type, *arguments):
    handle = ctypes.c_int64()
    _call_library(f"{object_type}_create", ctypes.addressof(handle), *arguments)
    return handle.value


def _get_attributes(object_type, descriptor, *names):
    values = []
    for name in map(_ATTRIBUTE_ENUMS[object_type].__getitem__, names):
        value = np.zeros(1, getattr(cublasLt, f"get_{object_type}_attribute_dtype")(name))
        _call_library(
            f"{object_type}_get_attribute", descriptor, name, value.ctypes.data, value.nbytes, 0
        )
        values.append(value.item())
    return values


def _view_matrix(address, layout):
    names = "TYPE", "ROWS", "COLS", "LD", "BATCH_COUNT", "STRIDED_BATCH_OFFSET", "ORDER"
    data_type, rows, columns, leading, batch, step, order = _get_attributes(
        "matrix_layout", layout, *names
    )
    assert order == cublasLt.Order.COL
    assert leading >= rows
    return driver.view_checked_memory(
        address, (batch, rows, columns), _TYPES[data_type], (step, 1, leading)
    )


def matmul_algo_get_heuristic(
    handle, operation, a, b, c, d, preference, requested_count, results, returned_count
):
    names = [f"MIN_ALIGNMENT_{letter}_BYTES" for letter in "ABCD"]
    _preferences[operation] = _get_attributes(
        "matmul_preference", preference, "MAX_WORKSPACE_BYTES", *names
    )
    driver.view_memory(results, [1], cublasLt.matmul_heuristic_result_dtype)["algo"]["data_"] = (
        _ALGORITHM_ID
    )
    ctypes.c_int32.from_address(returned_count).value = requested_count


def matmul(
    handle,
    operation,
    alpha,
    a,
    a_layout,
    b,
    b_layout,
    beta,
    c,
    c_layout,
    d,
    d_layout,
    algo,
    workspace,
    size,
    stream,
):
    max_workspace_bytes, *alignments = _preferences[operation]
    assert ctypes.c_uint64.from_address(algo).value == _ALGORITHM_ID
    assert size >= max_workspace_bytes
    assert not any(address % alignment for address, alignment in zip((a, b, c, d), alignments))
    driver.view_checked_memory(workspace, [size], np.uint8, [1])
    names = "COMPUTE_TYPE", "SCALE_TYPE", "TRANSA", "TRANSB", "EPILOGUE", "BIAS_POINTER"
    compute, scale, transposes_a, transposes_b, epilogue, bias_address = _get_attributes(
        "matmul_desc", operation, *names
    )
    first, second, addend, out = map(
        _view_matrix, (a, b, c, d), (a_layout, b_layout, c_layout, d_layout)
    )
    first = first.mT if transposes_a else first
    second = second.mT if transposes_b else second
    is_tf32 = compute == cublas.ComputeType.COMPUTE_32F_FAST_TF32
    assert compute == cublas.ComputeType.COMPUTE_32F or (is_tf32 and first.dtype == np.float32)
    assert scale == CudaDataType.CUDA_R_32F
    assert first.dtype == second.dtype
    assert out.dtype in (first.dtype, np.float32)
    assert out.shape == (*first.shape[:2], second.shape[2])
    name = cublasLt.Epilogue(epilogue).name
    bias = None
    if "BIAS" in name:
        assert bias_address % 256 == 0
        bias = driver.view_checked_memory(bias_address, (out.shape[1], 1), out.dtype, (1, 1))
    alpha, beta = (ctypes.c_float.from_address(address).value for address in (alpha, beta))

    def round_operand(matrix):
        values = matrix.astype(np.float32)
        return (values.view(np.uint32) + 0x1000 & 0xFFFFE000).view("f4") if is_tf32 else values

    def run():
        with np.errstate(all="ignore"):
            result = alpha * round_operand(first) @ round_operand(second)
            result += beta * addend.astype(np.float32) if beta else 0
            result += 0 if bias is None else bias.astype(np.float32)
            # The library need not propagate NaN through ReLU.
            out[...] = np.fmax(result, 0) if "RELU" in name else result

    driver.submit("cuBLASLt", run, [a, b, d, workspace, bias_address], stream)


def _check_against_nvmath(name, function):
    signature = inspect.signature(getattr(cublasLt, name))

    def call(*arguments):
        signature.bind(*arguments)
        assert all(isinstance(argument, int) for argument in arguments), name
        return function(*arguments)

    return call


@functools.cache
def load():
    functions = {
        "create": lambda: 1,
        "get_version": _library.cublasLtGetVersion,
        "matmul": matmul,
        "matmul_algo_get_heuristic": matmul_algo_get_heuristic,
    }
    for object_type in _ATTRIBUTE_ENUMS:
        functions[f"{object_type}_create"] = functools.partial(_create_object, object_type)
        for name in (f"{object_type}_destroy", f"{object_type}_set_attribute"):
            functions[name] = functools.partial(_call_library, name)
    types = {name: value for name, value in vars(cublasLt).items() if isinstance(value, type)}
    return SimpleNamespace(
        **types, **{n: _check_against_nvmath(n, f) for n, f in functions.items()}
    )
