"""Emulated device memory, streams and graphs.

As on a GPU, captured work does not run until it is replayed, and then uses the addresses and
scalars that it was captured with. Replaying over memory that has since been freed fails.
"""

import bisect
import collections
import contextlib
import ctypes
import itertools
import time
import weakref
from types import SimpleNamespace

import numpy as np

_libc = ctypes.CDLL(None)
_libc.free.argtypes = [ctypes.c_void_p]
_allocations = weakref.WeakValueDictionary()
_pinned_buffers = []
streams = weakref.WeakValueDictionary()


class Memory:
    """Exactly `size` bytes, so that AddressSanitizer sees any overrun."""

    def __init__(self, size):
        if state.bytes_in_use + size > state.memory_limit:
            raise MemoryError(f"Out of memory allocating {size:,} bytes")
        address = ctypes.c_void_p()
        assert not _libc.posix_memalign(ctypes.byref(address), 256, ctypes.c_size_t(size or 1))
        self.ptr = address.value
        self.size = size
        ctypes.memset(self.ptr, 0xFF, size)  # NaN, or -1
        state.bytes_in_use += size
        _allocations[self.ptr] = self
        weakref.finalize(self, _free_memory, self.ptr, size).atexit = False


def _free_memory(address, size):
    state.bytes_in_use -= size
    _libc.free(address)


class _PooledBlock:
    """The base of an array. Memory goes back to its pool when the last view of it has gone."""

    def __init__(self, memory, size):
        self.memory = memory
        self.__array_interface__ = _make_array_interface(memory.ptr, (size,), np.uint8)


class MemoryPool:
    def __init__(self, allocator):
        self._allocator = allocator
        self._free_blocks = []

    def malloc(self, size):
        large_blocks = [memory for memory in self._free_blocks if memory.size >= size]
        memory = (
            min(large_blocks, key=lambda block: block.size)
            if large_blocks
            else self._allocator(size)
        )
        self._free_blocks = [block for block in self._free_blocks if block is not memory]
        pooled_block = _PooledBlock(memory, size)
        weakref.finalize(pooled_block, lambda: self._free_blocks.append(memory))
        return pooled_block


def allocate(size):
    state.calls["allocate"] += 1
    return state.allocator(size) if state.allocator else _PooledBlock(Memory(size), size)


@contextlib.contextmanager
def using_allocator(allocator):
    previous_allocator = state.allocator
    state.allocator = allocator
    try:
        yield
    finally:
        state.allocator = previous_allocator


def _make_array_interface(address, shape, dtype, strides=None):
    typestr = f"|V{np.dtype(dtype).itemsize}" if dtype != np.uint8 else "|u1"
    return {"data": (address, False), "shape": shape, "typestr": typestr, "strides": strides}


def view_memory(address, shape, dtype, strides=None):
    interface = _make_array_interface(address, tuple(shape), dtype, strides and tuple(strides))
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


def view_checked_memory(address, shape, dtype, strides):
    """Return a bounds-checked view for a library call. `strides` are in elements."""
    size = np.dtype(dtype).itemsize
    end = address + size * (1 + sum((n - 1) * stride for n, stride in zip(shape, strides)))
    (memory,) = _find_allocations([address])
    assert end <= memory.ptr + memory.size, "the descriptor reaches past its array"
    return view_memory(address, shape, dtype, [size * stride for stride in strides])


def _find_allocations(addresses):
    starts = sorted(_allocations)
    allocations = []
    for address in addresses:
        memory = _allocations.get(starts[bisect.bisect(starts, address) - 1])
        if memory and memory.ptr <= address < memory.ptr + max(memory.size, 1):
            allocations.append(memory)
    return allocations


class Pointer:
    def __init__(self, ptr):
        self.ptr = ptr

    def memset_async(self, value, size):
        submit("fill", lambda: ctypes.memset(self.ptr, value, size), [self.ptr] if size else [])


def alloc_pinned_memory(size):
    _pinned_buffers.append(np.empty(size, np.uint8))
    return _pinned_buffers[-1].data


def is_pinned(host):
    return any(np.may_share_memory(host, block) for block in _pinned_buffers)


def submit(name, run, addresses, stream=None):
    """Run work, or add it to the capture. `addresses` may include scalars, which are ignored."""
    assert stream in (None, state.stream.ptr), f"{name} was given another stream"
    state.calls[name] += 1
    if state.recording is None and state.executes:
        run()
    elif state.recording is not None:
        state.recording.append((name, run, [weakref.ref(m) for m in _find_allocations(addresses)]))


def record_transfer(transfer_type):
    if state.recording is not None:
        raise RuntimeError(f"the current stream is capturing, so a {transfer_type} is disallowed")
    state.calls[transfer_type] += 1


def is_reversed(kernel):
    """Return whether to run threads in reverse. Unless a test chooses, each kernel alternates."""
    return bool(state.calls[kernel] % 2) if state.reverse is None else state.reverse


class Graph:
    def __init__(self, nodes):
        self._nodes = nodes

    def launch(self):
        assert state.recording is None
        state.calls["graph"] += 1
        for name, run, memories in self._nodes:
            assert all(memory() for memory in memories), f"{name} would use freed memory"
            run()


class Stream:
    _handles = itertools.count()

    def __init__(self, non_blocking=False):
        self.ptr = next(self._handles)
        self.awaited_events = []
        self.pending = []
        """Work that is deferred until another stream waits for this one."""
        streams[self.ptr] = self

    def record(self):
        assert state.recording is None
        return SimpleNamespace(stream=self, work=list(self.pending), calls=state.calls.total())

    def wait_event(self, event):
        assert state.recording is None
        self.awaited_events = [event]
        for work in event.work:
            event.stream.pending.remove(work)
            work()

    def __enter__(self):
        self._previous_stream = state.stream
        state.stream = self

    def __exit__(self, *_):
        state.stream = self._previous_stream

    def begin_capture(self):
        assert self.ptr
        assert self is state.stream
        assert state.recording is None
        state.calls["capture"] += 1
        state.recording = []

    def end_capture(self):
        nodes = state.recording
        state.recording = None
        return Graph(nodes)

    def synchronize(self):
        record_transfer("wait")


class Event:
    def __init__(self, disable_timing=False):
        self.timestamp = 0

    def record(self):
        self.timestamp = time.perf_counter()

    def synchronize(self):
        record_transfer("wait")


state = SimpleNamespace(
    stream=Stream(),
    recording=None,
    allocator=None,
    reverse=None,
    executes=True,
    capability=9,
    bytes_in_use=0,
    memory_limit=float("inf"),
    calls=collections.Counter(),
)


@contextlib.contextmanager
def count_calls():
    """Yield a Counter that holds, after the block, the device calls that were made in it."""
    initial_calls = state.calls.copy()
    calls = collections.Counter()
    yield calls
    calls.update(state.calls - initial_calls)
