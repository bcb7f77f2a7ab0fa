"""A GPU's memory, transfers, timers and CUDA graphs.

Work goes to CuPy's current stream, so it is ordered with a user's own operations on `gpu_data`.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np

from caffe_lite.backends.cuda import libraries
from caffe_lite.backends.cuda.launcher import KernelLauncher
from caffe_lite.backends.device import FLOAT32, Array, Device, NotCapturableError, Shape, Step
from caffe_lite.errors import CaffeError, PrecisionError

_BUFFER_GROWTH_FACTOR = 1.25
"""With this headroom, a buffer that grows once from 600x800 images also fits 600x1000."""
_BUSY_WAIT_CYCLES_PER_STEP = 2_000_000
"""About a millisecond, which is longer than the host takes to queue a layer."""
_STAGING_HALF_BYTES = 16 << 20
_STAGING_ALIGNMENT = 256


class CudaDevice(Device):
    """One GPU at one precision. Threads take turns on it, under the lock that `activate` holds."""

    on_host = False

    def __init__(self, cupy: Any, device_id: int, precision: str) -> None:
        super().__init__()
        self.xp = cupy
        self.device_id = device_id
        properties = cupy.cuda.runtime.getDeviceProperties(device_id)
        self.device_name = properties["name"].decode()
        major, minor = properties["major"], properties["minor"]
        if (major, minor) < (7, 5) and cupy.cuda.runtime.runtimeGetVersion() >= 13000:
            raise CaffeError(
                f"the {self.device_name} has compute capability {major}.{minor}, but CUDA 13 needs "
                "7.5 or higher; install caffe_lite with its cuda12 extra in a new environment"
            )
        if major < 8 and precision == "bf16":
            raise PrecisionError(
                f"bf16 needs compute capability 8.0, which the {self.device_name} lacks; use fp32"
            )
        self.precision = precision if major >= 8 else "fp32"
        self.name = f"GPU {device_id} ({self.device_name}) in {self.precision}"
        if precision == "bf16":
            self.compute_dtype = np.dtype(libraries.load_bfloat16())

        # Many cuDNN engines reorder a copy of their input: in tf32, nearly all except Hopper's.
        megabytes_by_precision = {"fp32": 160, "tf32": 96 if major == 9 else 160, "bf16": 48}
        self._library_workspace_bytes = megabytes_by_precision[self.precision] << 20
        self._lock = threading.RLock()
        # The workspaces are not thread-local, since a graph outlives the thread that captured it.
        self._workspaces = SimpleNamespace()
        self._last_stream: Any = None
        self._retained_by_capture: list[object] | None = None
        """What the graph under capture must keep alive, or None outside a capture."""
        self._graph_allocations: list[Any] = []
        with self.activate():
            self.kernels = KernelLauncher(cupy, self.compute_dtype)
            self._staging_buffer = _StagingBuffer(cupy)
            self._capture_stream = cupy.cuda.Stream(non_blocking=True)
            self._graph_pool = cupy.cuda.MemoryPool(self._allocate_for_graphs)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with self._lock, self.xp.cuda.Device(self.device_id):
            stream = self.xp.cuda.get_current_stream()
            if self._retained_by_capture is None:
                if self._last_stream is not None and self._last_stream.ptr != stream.ptr:
                    self._last_stream.synchronize()
                self._last_stream = stream
            yield

    @property
    def stream_pointer(self) -> int:
        """The current stream's handle, for cuDNN and cuBLASLt."""
        return int(self.xp.cuda.get_current_stream().ptr)

    def empty(self, shape: Shape, dtype: Any = FLOAT32) -> Array:
        return self.xp.empty(shape, dtype)

    def allocate_persistent(self, byte_count: int, is_replacement: bool) -> Array:
        self.require_not_capturing()
        if is_replacement:
            self.capture_generation += 1
            # Outgrown buffers would otherwise accumulate in the pool.
            self.xp.get_default_memory_pool().free_all_blocks()
            with suppress(MemoryError):
                return self.empty((int(byte_count * _BUFFER_GROWTH_FACTOR),), np.uint8)
        return self.empty((byte_count,), np.uint8)

    def get_library_workspace(self) -> Array:
        """Return the uint8 workspace of cuDNN and cuBLASLt. It never grows or moves."""
        return self.get_workspace("libraries", (self._library_workspace_bytes,), np.uint8)

    def upload(self, host_array: np.ndarray, out: Array) -> None:
        self.require_not_capturing()
        if out.size:
            out.set(self._staging_buffer.stage_array(host_array, out.shape, out.dtype))

    def download(self, array: Array) -> np.ndarray:
        self.require_not_capturing()
        return np.asarray(array.get())

    def synchronize(self) -> None:
        with self.activate():
            self.xp.cuda.get_current_stream().synchronize()

    def get_used_memory(self) -> int:
        with self.activate():
            free_bytes, total_bytes = self.xp.cuda.runtime.memGetInfo()
        return int(total_bytes - free_bytes)

    def time_steps(self, steps: Sequence[Step]) -> list[float]:
        self.require_not_capturing()
        events = [self.xp.cuda.Event() for _ in range(len(steps) + 1)]
        self.kernels.launch_blocks("busy_wait", 1, _BUSY_WAIT_CYCLES_PER_STEP * len(steps))
        events[0].record()
        for step, event in zip(steps, events[1:]):
            step()
            event.record()
        events[-1].synchronize()
        return [self.xp.cuda.get_elapsed_time(start, end) / 1000 for start, end in pairwise(events)]

    def capture(self, step: Step) -> Step:
        # Temporary arrays come from one pool that all graphs share, as no two run at once.
        self.require_not_capturing()
        stream = self._capture_stream
        self._retained_by_capture = []
        try:
            with stream, self.xp.cuda.using_allocator(self._allocate_temporary):
                stream.begin_capture()
                try:
                    step()
                finally:
                    graph = stream.end_capture()
            return _CapturedGraph(graph, self._retained_by_capture)
        finally:
            self._retained_by_capture = None

    def require_not_capturing(self) -> None:
        """Raise NotCapturableError during a capture. Call it before work that no graph can hold."""
        if self._retained_by_capture is not None:
            raise NotCapturableError

    def retain_for_graph(self, plan: object) -> None:
        """Keep a library's `plan` alive for as long as the graph under capture, if any."""
        if self._retained_by_capture is not None:
            self._retained_by_capture.append(plan)

    def _allocate_temporary(self, byte_count: int) -> Any:
        """Round up to a power of two, or each slightly larger image would grow the pool."""
        return self._graph_pool.malloc(1 << (byte_count - 1).bit_length())

    def _allocate_for_graphs(self, byte_count: int) -> Any:
        # A pool frees its idle blocks when memory runs short, but graphs still write to them.
        memory = self.xp.cuda.Memory(byte_count)
        self._graph_allocations.append(memory)
        return self.xp.cuda.MemoryPointer(memory, 0)


class _CapturedGraph:
    """A CUDA graph, with the library plans that its nodes refer to. Calling it launches it."""

    def __init__(self, graph: Any, plans: list[object]) -> None:
        self._graph = graph
        self._plans = plans

    def __call__(self) -> None:
        self._graph.launch()


class _StagingBuffer:
    """Pinned memory, from which a copy to the device is asynchronous.

    Its two halves are filled in turn, and each is reused only after the device has read it.
    """

    def __init__(self, cupy: Any) -> None:
        memory = cupy.cuda.alloc_pinned_memory(2 * _STAGING_HALF_BYTES)
        self._halves = np.frombuffer(memory, np.uint8, 2 * _STAGING_HALF_BYTES).reshape(2, -1)
        self._read_events = [cupy.cuda.Event(disable_timing=True) for _ in self._halves]
        self._half_index = 0
        self._offset = 0

    def stage_array(self, values: np.ndarray, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Return a contiguous copy of `values` in `shape` and `dtype`, pinned if it fits."""
        byte_count = values.size * dtype.itemsize
        if byte_count > _STAGING_HALF_BYTES:
            return np.ascontiguousarray(values, dtype).reshape(shape)
        if self._offset + byte_count > _STAGING_HALF_BYTES:
            self._read_events[self._half_index].record()
            self._half_index = 1 - self._half_index
            self._offset = 0
            self._read_events[self._half_index].synchronize()
        staged = self._halves[self._half_index, self._offset : self._offset + byte_count].view(
            dtype
        )
        self._offset += byte_count + -byte_count % _STAGING_ALIGNMENT
        staged.reshape(values.shape)[...] = values
        return staged.reshape(shape)
