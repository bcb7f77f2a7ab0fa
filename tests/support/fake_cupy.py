"""A fake CuPy that runs the real kernel source on the CPU.

It is strict where CuPy is: host and device arrays do not mix, new memory holds garbage, and
only the functions listed here exist. Memory, streams and graphs are in fake_driver.py.
"""

import contextlib
import ctypes
import functools
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from support import fake_driver as driver

CREATORS = ["arange", "full_like"]
FUNCTIONS = [
    "abs",
    "add",
    "argmax",
    "expm1",
    "log",
    "log1p",
    "power",
    "sign",
    "subtract",
    "take",
    "take_along_axis",
    "tanh",
    "divide",
    "exp",
    "matmul",
    "maximum",
    "minimum",
    "multiply",
    "sqrt",
    "square",
    "trunc",
    "where",
]
MEMORY_BYTES = 80 << 30


def _view_on_host(value):
    """Return a host view that, like a captured address, does not keep the memory allocated."""
    if isinstance(value, (list, tuple)):
        return type(value)(map(_view_on_host, value))
    if isinstance(value, DeviceArray):
        return driver.view_memory(value.data.ptr, value.shape, value.dtype, value.strides)
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was used as a device array")
    return value


def _get_addresses(*values):
    return [value.data.ptr for value in values if isinstance(value, DeviceArray) and value.size]


def _allocate_array(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.asarray(driver.allocate(size))[:size].view(dtype).reshape(shape).view(DeviceArray)


def _wrap_as_device_call(function):
    def call(*arguments, out=None, **options):
        host_views = _view_on_host(arguments)
        if function is np.matmul and driver.state.recording is not None:
            raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")

        def compute(host_views=host_views):
            with np.errstate(all="ignore"):
                return np.asarray(function(*host_views, **options))

        # During a capture, only the result's shape counts, and the indices are uninitialized.
        is_probe = driver.state.recording is not None and function in (np.take, np.take_along_axis)
        result = compute(
            (host_views[0], np.zeros_like(host_views[1]), *host_views[2:])
            if is_probe
            else host_views
        )
        out = out[0] if isinstance(out, tuple) else out
        out = _allocate_array(result.shape, result.dtype) if out is None else out
        target = _view_on_host(out)
        get_result = compute if driver.state.recording is not None else lambda: result
        name = f"cupy.{function.__name__}"
        driver.submit(
            name, lambda: np.copyto(target, get_result()), _get_addresses(*arguments, out)
        )
        return out

    return call


def _add_at(array, indices, values):
    host_views = _view_on_host((array, indices, values))
    driver.submit(
        "cupy.add.at", lambda: np.add.at(*host_views), _get_addresses(array, indices, values)
    )


def _wrap_as_download(method):
    def call(self):
        driver.record_transfer("read")
        return method(_view_on_host(self))

    return call


class DeviceArray(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        function = ufunc if method == "__call__" else getattr(ufunc, method)
        return _wrap_as_device_call(function)(*inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        raise TypeError(f"numpy.{function.__name__} was given a device array")

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        assert not any(isinstance(part, (np.ndarray, list)) for part in index)
        return super().__getitem__(index if ... in index else (*index, ...))

    def __setitem__(self, index, value):
        self[index]._assign("cupy.copyto", value)

    def _assign(self, name, value):
        target = _view_on_host(self)
        source = _view_on_host(value)
        driver.submit(name, lambda: target.__setitem__(..., source), _get_addresses(self, value))

    def fill(self, value):
        self._assign("fill", value)

    def reshape(self, *shape):
        result = super().reshape(*shape)
        assert result.data.ptr == self.data.ptr or not self.size, "reshape made a copy"
        return result

    def astype(self, dtype, copy=True):
        is_unchanged = self.dtype == dtype and not copy
        return self if is_unchanged else _wrap_as_device_call(np.ndarray.astype)(self, dtype)

    @property
    def data(self):
        return driver.Pointer(self.__array_interface__["data"][0])

    __bool__ = _wrap_as_download(bool)
    __int__ = _wrap_as_download(int)
    __float__ = _wrap_as_download(float)
    __index__ = _wrap_as_download(np.ndarray.__index__)
    get = _wrap_as_download(np.ndarray.copy)
    item = _wrap_as_download(np.ndarray.item)
    tolist = _wrap_as_download(np.ndarray.tolist)

    def set(self, host):
        assert type(host) is np.ndarray
        assert (host.shape, host.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        driver.record_transfer("upload" if driver.is_pinned(host) else "pageable upload")
        _view_on_host(self)[...] = host


@functools.cache
def _compile_kernels(code):
    declarations = re.findall(r"^KERNEL (?:THREADS\((\d+)\) )?(\w+)", code, re.MULTILINE)
    exports = [f"EXPORT({name}, {int(bool(threads))})" for threads, name in declarations]
    flags = ["-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-std=c++17", "-shared", "-fPIC"]
    flags += ["-Wl,-Bsymbolic", *shlex.split(os.environ.get("EMULATOR_FLAGS", ""))]
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "kernels.so")
        header = Path(__file__).with_name("cuda_on_cpu.h")
        command = ["g++", *flags, "-include", header, "-x", "c++", "-", "-o", library]
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        source = "\n".join([code, *exports])
        subprocess.run(command, input=source, text=True, check=True, env=environment)
        return ctypes.PyDLL(str(library))  # Holds the GIL, since the emulator has globals.


class RawModule:
    def __init__(self, code, options):
        self._library = _compile_kernels(code)

    def get_function(self, name):
        launch = getattr(self._library, f"launch_{name}")
        launch.restype = ctypes.c_bool

        def call(grid, block, arguments):
            assert all(isinstance(argument, np.generic) for argument in arguments)
            values = [np.array(argument) for argument in arguments]

            def run():
                pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
                is_valid = launch(*grid, *block, pointers, driver.is_reversed(name))
                assert is_valid, f"{name}: bad launch or barrier"

            driver.submit(
                name, run, [int(argument) for argument in arguments if argument.dtype == np.uint64]
            )

        return call


class _Device(contextlib.nullcontext):
    def use(self):
        pass


cupy = SimpleNamespace(
    __version__="emulated",
    ndarray=DeviceArray,
    RawModule=RawModule,
    empty=_allocate_array,
    get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
    cuda=SimpleNamespace(
        Device=_Device,
        Event=driver.Event,
        Memory=driver.Memory,
        MemoryPointer=lambda mem, offset: mem,
        MemoryPool=driver.MemoryPool,
        Stream=driver.Stream,
        alloc_pinned_memory=driver.alloc_pinned_memory,
        get_current_stream=lambda: driver.state.stream,
        get_elapsed_time=lambda start_event, end_event: (
            1000 * (end_event.timestamp - start_event.timestamp)
        ),
        using_allocator=driver.using_allocator,
        runtime=SimpleNamespace(
            driverGetVersion=lambda: 13000,
            getDeviceCount=lambda: 1,
            getDeviceProperties=lambda device: {
                "name": b"emulated",
                "major": driver.state.capability,
                "minor": 0,
            },
            memGetInfo=lambda: (MEMORY_BYTES - driver.state.bytes_in_use, MEMORY_BYTES),
            runtimeGetVersion=lambda: 13000,
        ),
    ),
    **{name: _wrap_as_device_call(getattr(np, name)) for name in CREATORS + FUNCTIONS},
)


cupy.add.at = _add_at
