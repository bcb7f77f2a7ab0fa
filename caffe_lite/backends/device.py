"""What a backend provides besides arithmetic: memory, copies, timing and graph capture."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

Array = Any
"""A NumPy or CuPy array."""
Shape = tuple[int, ...]
Step = Callable[[], object]
"""A function that enqueues work on a device."""

FLOAT32 = np.dtype(np.float32)
PRECISIONS = ("fp32", "tf32", "bf16")


class NotCapturableError(Exception):
    """A step synchronizes with the host, so it cannot be captured as a graph."""


class Device(ABC):
    """A CPU or a GPU in one precision."""

    xp: Any
    """The array module: NumPy or CuPy."""
    name: str
    """A description for messages, such as "CPU (2 threads)"."""
    on_host: bool
    """Whether device memory is host memory, so that reading a count needs no synchronization."""
    precision = "fp32"
    compute_dtype: np.dtype = FLOAT32
    """The dtype of GEMM operands, and of the activations that need not be float32."""
    can_capture = False
    capture_generation = 0
    """A counter that changes when all captured graphs become invalid, as when a Buffer moves."""

    def __init__(self) -> None:
        self._workspaces: Any = threading.local()

    @abstractmethod
    def activate(self) -> AbstractContextManager[Any]:
        """Return a reentrant context that makes this device current. All work belongs inside it."""

    # Memory

    @abstractmethod
    def empty(self, shape: Shape, dtype: Any = FLOAT32) -> Array:
        """Allocate an uninitialized array for one pass. Use a Buffer for a longer lifetime."""

    def allocate_persistent(self, byte_count: int, is_replacement: bool) -> Array:
        """Allocate a Buffer's storage: a flat uint8 array of at least `byte_count` elements.

        `is_replacement` means that the Buffer has outgrown its previous storage.
        """
        return self.empty((byte_count,), np.uint8)

    def view_bytes(self, storage: Array, shape: Shape, dtype: Any) -> Array:
        """Return the start of the flat uint8 `storage` as an array of `shape` and `dtype`."""
        return storage[: count_bytes(shape, dtype)].view(dtype).reshape(shape)

    def get_workspace(self, name: str, shape: Shape, dtype: Any = FLOAT32) -> Array:
        """Return scratch memory, which is valid until this thread requests `name` again."""
        buffer = getattr(self._workspaces, name, None)
        if buffer is None:
            buffer = Buffer(self)
            setattr(self._workspaces, name, buffer)
        return buffer.view(shape, dtype)

    def get_used_memory(self) -> int:
        """Return the bytes that all processes use on a GPU, or 0 on the CPU."""
        return 0

    def describe_out_of_memory(self) -> str:
        """Return an out-of-memory message that names the settings to reduce."""
        precision_hint = "" if self.on_host or self.precision == "bf16" else ", or precision bf16"
        return (
            f"out of memory on {self.name}; use smaller images (SCALES, MAX_SIZE) or fewer RoIs "
            f"(TRAIN.BATCH_SIZE, RPN_PRE_NMS_TOP_N, TEST.RPN_POST_NMS_TOP_N){precision_hint}"
        )

    # Transfers and copies

    @abstractmethod
    def upload(self, host_array: np.ndarray, out: Array) -> None:
        """Copy `host_array` to the device array `out` of the same shape, converting the dtype."""

    @abstractmethod
    def download(self, array: Array) -> np.ndarray:
        """Wait for the device and return `array` on the host, for reading: it may be a view."""

    def to_device(self, values: Any, dtype: Any = FLOAT32) -> Array:
        """Return a new device array with the shape and the contents of the array-like `values`."""
        host_array = np.asarray(values)
        out = self.empty(host_array.shape, dtype)
        self.upload(host_array, out)
        return out

    @abstractmethod
    def copy(self, source: Array, out: Array) -> None:
        """Copy `source` to `out`, converting between float32 and `compute_dtype`.

        Either the sizes are equal, or the shapes are (..., M) and (..., N), and the last axis is
        truncated or padded with zeros.
        """

    def to_compute_dtype(self, array: Array) -> Array:
        """Return `array` in `compute_dtype`, as a temporary copy if its dtype differs."""
        if array.dtype == self.compute_dtype:
            return array
        converted = self.empty(array.shape, self.compute_dtype)
        self.copy(array, converted)
        return converted

    def clear(self, out: Array) -> None:
        """Fill the contiguous array `out` with zeros."""
        out.fill(0)

    @abstractmethod
    def transpose(self, source: Array, out: Array, accumulate: bool = False) -> None:
        """Write the transpose of the (B, M, N) `source` to the (B, N, M) `out`, or add it.

        Each array may be float32 or `compute_dtype`. This converts between NCHW and NHWC.
        """

    # Execution

    def capture(self, step: Step) -> Step:
        """Capture the work that `step` enqueues, without running it, and return its replay.

        Raises:
            NotCapturableError: The device has no graphs, or `step` synchronizes with the host.
        """
        raise NotCapturableError

    def synchronize(self) -> None:  # noqa: B027
        """Wait until all enqueued work has finished."""

    def time_steps(self, steps: Sequence[Step]) -> list[float]:
        """Run `steps` in order, and return the seconds of device time that each took."""
        timestamps = [time.perf_counter()]
        for step in steps:
            step()
            timestamps.append(time.perf_counter())
        return np.diff(timestamps).tolist()


class Buffer:
    """Persistent device memory that grows to the largest size requested and is otherwise reused."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._storage: Array = None
        self._array: Array = None

    def view(self, shape: Shape, dtype: Any = FLOAT32) -> Array:
        """Return the memory as an array of `shape` and `dtype`. Growing discards the contents."""
        if self._array is None or self._array.shape != shape or self._array.dtype != dtype:
            byte_count = count_bytes(shape, dtype)
            if self._storage is None or len(self._storage) < byte_count:
                is_replacement = self._storage is not None
                self._storage = self._array = None  # Freeing first lowers the peak.
                self._storage = self._device.allocate_persistent(byte_count, is_replacement)
            self._array = self._device.view_bytes(self._storage, shape, dtype)
        return self._array


def count_bytes(shape: Shape, dtype: Any) -> int:
    """Return the size in bytes of a contiguous array of `shape` and `dtype`."""
    return math.prod(shape) * np.dtype(dtype).itemsize
