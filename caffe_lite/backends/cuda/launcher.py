"""Compilation of the kernels, and launches that check arguments against their signatures."""

import re
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.backends.device import FLOAT32, Array
from caffe_lite.errors import LayerError

COMPILER_OPTIONS = ("--fmad=false",)
_HEADERS = ("common.cuh", "geometry.cuh")
_DEFAULT_BLOCK_SIZE = 256
_MAX_BLOCK_COUNT = 1 << 16
_VECTOR_LANE_COUNT = 8
_VECTOR_ALIGNMENT = 16
_DTYPES: dict[str, Any] = {
    "bool": np.bool_,
    "byte": np.uint8,
    "int": np.int32,
    "unsigned": np.uint32,
    "u64": np.uint64,
    "float": np.float32,
    "double": np.float64,
    "Box": np.float32,
    "FloatArray": np.float32,
}
_KERNEL_PATTERN = re.compile(r"^KERNEL (?:THREADS\((\d+)\) )?(\w+)\(([^)]*)\)", re.MULTILINE)
_PARAMETER_PATTERN = re.compile(r"(\w+)(\*?) (\w+)\s*(?:,|$)")


class KernelParameter(NamedTuple):
    """A parameter for which the caller passes an argument."""

    name: str
    type_name: str
    is_array: bool
    has_pitch: bool
    """Whether the next C parameter takes the distance between this array's rows."""


class KernelSignature(NamedTuple):
    """A kernel's threads per block and its parameters."""

    block_size: int
    parameters: list[KernelParameter]


@cache
def read_kernel_source() -> str:
    """Return the headers and all .cu files, concatenated."""
    directory = files("caffe_lite.backends.cuda").joinpath("kernels")
    names = sorted(path.name for path in directory.iterdir() if path.name.endswith(".cu"))
    return "\n".join(directory.joinpath(name).read_text() for name in (*_HEADERS, *names))


def parse_signatures(source: str) -> dict[str, KernelSignature]:
    """Return the signature of each KERNEL in `source`, by name."""
    signatures = {}
    for block_size, kernel_name, parameter_list in _KERNEL_PATTERN.findall(source):
        parameters = [
            KernelParameter(
                name,
                type_name,
                is_array=bool(asterisk) or type_name == "FloatArray",
                has_pitch=f" {name}_pitch" in parameter_list,
            )
            for type_name, asterisk, name in _PARAMETER_PATTERN.findall(parameter_list)
            if not name.endswith("_pitch")
        ]
        signatures[kernel_name] = KernelSignature(
            int(block_size or _DEFAULT_BLOCK_SIZE), parameters
        )
    return signatures


def count_chunks(item_count: int, chunk_size: int) -> int:
    """Return item_count / chunk_size, rounded up."""
    return -(-item_count // chunk_size)


class KernelLauncher:
    """The compiled kernels of one device.

    CuPy passes arguments unchecked, so a wrong dtype or stride would corrupt memory. Each launch
    therefore converts scalars to their C types and checks every array. None is a null pointer.

    Args:
        cupy: The CuPy module.
        compute_dtype: The dtype that a FloatArray parameter accepts besides float32.
    """

    def __init__(self, cupy: Any, compute_dtype: np.dtype) -> None:
        self._array_type = cupy.ndarray
        self._compute_dtype = compute_dtype
        self._module = cupy.RawModule(code=read_kernel_source(), options=COMPILER_OPTIONS)
        self._signatures = parse_signatures(read_kernel_source())
        # Load every kernel now, since loading one during a stream capture would fail.
        self._functions = {name: self._module.get_function(name) for name in self._signatures}

    def launch(self, kernel_name: str, item_count: int, *arguments: Any) -> None:
        """Launch one thread per item. The kernel's first parameter receives `item_count`."""
        self.launch_blocks(kernel_name, _count_blocks(item_count), item_count, *arguments)

    def launch_vectorized(
        self, kernel_name: str, element_count: int, row_length: int, *arguments: Any
    ) -> None:
        """Launch one thread per vector, with no vector crossing a row of `row_length` elements.

        The kernel's first two parameters receive `element_count` and the lane count.
        """
        lane_count = self.choose_lane_count(row_length, *arguments)
        block_count = _count_blocks(element_count // lane_count)
        self.launch_blocks(kernel_name, block_count, element_count, lane_count, *arguments)

    def choose_lane_count(self, row_length: int, *arguments: Any) -> int:
        """Return 8 if `row_length` and the arrays' alignment allow vector loads, else 1."""
        arrays = (argument for argument in arguments if isinstance(argument, self._array_type))
        is_aligned = not any(array.data.ptr % _VECTOR_ALIGNMENT for array in arrays)
        return _VECTOR_LANE_COUNT if is_aligned and row_length % _VECTOR_LANE_COUNT == 0 else 1

    def launch_blocks(self, kernel_name: str, block_count: int, *arguments: Any) -> None:
        """Launch `block_count` blocks of the size that the kernel declares."""
        if not block_count:
            return
        block_size, parameters = self._signatures[kernel_name]
        c_values: list[np.generic] = []
        for parameter, value in zip(parameters, arguments, strict=True):
            if parameter.is_array:
                c_values.append(np.uint64(self._get_address(kernel_name, parameter, value)))
                if parameter.has_pitch:
                    c_values.append(np.int32(value.strides[0] // value.itemsize))
            elif parameter.type_name == "int" and not -(2**31) <= value < 2**31:
                raise LayerError(
                    f"too large for the GPU: {kernel_name} would take {parameter.name} = "
                    f"{value:,}, and the limit is {2**31 - 1:,}"
                )
            else:
                c_values.append(_DTYPES[parameter.type_name](value))
        self._functions[kernel_name]((block_count,), (block_size,), tuple(c_values))

    def _get_address(self, kernel_name: str, parameter: KernelParameter, array: Array) -> int:
        """Return the array's address, with the lowest bit set for a bf16 FloatArray."""
        if array is None:
            return 0
        expected_dtype = _DTYPES[parameter.type_name]
        if isinstance(array, self._array_type):
            address = int(array.data.ptr)
            is_bf16 = (
                parameter.type_name == "FloatArray"
                and array.dtype != FLOAT32
                and array.dtype == self._compute_dtype
            )
            is_contiguous = array.flags.c_contiguous or (
                parameter.has_pitch and array.ndim == 2 and array[:1].flags.c_contiguous
            )
            is_aligned = parameter.type_name != "Box" or address % _VECTOR_ALIGNMENT == 0
            if (is_bf16 or array.dtype == expected_dtype) and is_contiguous and is_aligned:
                return address + is_bf16
        raise TypeError(
            f"{kernel_name}: {parameter.name} must be a contiguous {np.dtype(expected_dtype)} "
            "array on the device"
        )


def _count_blocks(thread_count: int) -> int:
    return min(count_chunks(thread_count, _DEFAULT_BLOCK_SIZE), _MAX_BLOCK_COUNT)
