"""Capturing a net's passes as device graphs, and replaying them instead of their Python code.

A pass runs eagerly the first time, is captured the second time, and is replayed from then on.
A trace of the tensors that it accesses tells which ones to upload before a replay, and which
state to leave them in afterward.
"""

import logging
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from enum import Enum, auto
from typing import NamedTuple

from caffe_lite.backends.device import NotCapturableError, Shape, Step
from caffe_lite.errors import CaffeError
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.tensor import Tensor, TensorScope

log = logging.getLogger("caffe_lite")

MAX_CACHED_PASSES = 384
"""The number of passes, captured or only seen, that a net remembers by default."""


class _TensorState(NamedTuple):
    shape: Shape
    row_count: Tensor | None
    is_host_current: bool
    is_device_current: bool


class _Trace:
    """The tensors that one pass accesses. It implements `TensorObserver`."""

    def __init__(self) -> None:
        self.initial_states: dict[Tensor, _TensorState] = {}
        self.inputs: dict[Tensor, None] = {}
        """The tensors that are read before they are written, as an ordered set."""
        self.written: set[Tensor] = set()
        self.resized: set[Tensor] = set()

    def record_access(
        self, tensor: Tensor, *, reads: bool = False, writes: bool = False, resizes: bool = False
    ) -> None:
        if tensor not in self.initial_states:
            self.initial_states[tensor] = _get_state(tensor)
        if reads and tensor not in self.written:
            self.inputs[tensor] = None
        if writes:
            self.written.add(tensor)
        if resizes:
            self.resized.add(tensor)


class _CapturedPass:
    """A device graph, and the state in which running it leaves the tensors."""

    def __init__(self, launch: Step, trace: _Trace) -> None:
        self._launch = launch
        self._written = [(tensor, _get_state(tensor)) for tensor in trace.written]
        self._resized = [
            (tensor, tensor.shape, tensor.row_count) for tensor in trace.resized - trace.written
        ]

    def replay(self) -> None:
        self._launch()
        for tensor, shape, row_count in self._resized:
            tensor.resize(shape, row_count)
        for tensor, state in self._written:
            _set_state(tensor, state)
            if tensor.weight_cache:  # The graph includes the derivation of the cached layouts.
                tensor.weight_cache.mark_up_to_date(tensor.version)


class _Status(Enum):
    SEEN = auto()
    NOT_CAPTURABLE = auto()


class CaptureCache:
    """The captured passes of one net.

    Attributes:
        capacity: The number of passes to remember. The least recently used one is evicted.
        traced_scopes: The net's context, and those of the nets whose weights it shares.
    """

    def __init__(self, context: Context) -> None:
        self.capacity = MAX_CACHED_PASSES
        self.traced_scopes: list[TensorScope] = [context]
        self.passes: OrderedDict[tuple[str, Hashable, Hashable], _CapturedPass | _Status] = (
            OrderedDict()
        )
        self._context = context
        self._inputs_by_name: dict[str, dict[Tensor, None]] = {}
        self._validity_key: object = None
        self._has_warned = False

    def run(self, name: str, variant: Hashable, step: Step) -> bool:
        """Run `step` or replay its capture, and return True if it was replayed.

        The device calls of `step` must depend only on `name`, `variant`, the net's settings and the
        shapes of the tensors that it reads. It must leave all of its results in tensors.
        """
        ops = self._context.ops
        if not ops.can_capture:
            self.run_eagerly(step)
            return False
        generation = ops.capture_generation
        self._clear_if_stale()
        inputs = self._inputs_by_name.setdefault(name, {})
        signature = [
            (tensor.shape, tensor.is_cleared, tensor.row_count is None) for tensor in inputs
        ]
        key = (name, variant, tuple(signature))

        entry = self.passes.get(key)
        if entry is not None and entry is not _Status.NOT_CAPTURABLE:
            _upload_host_changes(inputs)
            if ops.capture_generation != generation:  # An upload has moved a buffer.
                entry = None
        if entry is _Status.SEEN:
            entry = self._capture_pass(step)
        if isinstance(entry, _CapturedPass):
            entry.replay()
        else:
            trace = _Trace()
            self._run_traced(step, trace)
            inputs |= trace.inputs

        self.passes[key] = _Status.SEEN if entry is None else entry
        self.passes.move_to_end(key)
        if len(self.passes) > self.capacity:
            self.passes.popitem(last=False)
        return isinstance(entry, _CapturedPass)

    def run_eagerly(self, step: Step) -> None:
        """Run a step that is never captured, but may change constants that captures rely on."""
        if self.passes:
            self._clear_if_stale()
        step()

    def clear(self) -> None:
        """Forget all passes."""
        self.passes.clear()

    def list_captured(self) -> list[str]:
        """Return the `name` of each pass that is ready for replay."""
        return [key[0] for key, entry in self.passes.items() if isinstance(entry, _CapturedPass)]

    def _clear_if_stale(self) -> None:
        context = self._context
        validity_key = (context.ops.capture_generation, context.cfg.compute_fingerprint())
        if validity_key != self._validity_key:
            self._validity_key = validity_key
            self.clear()

    def _run_traced(self, step: Step, trace: _Trace) -> None:
        for scope in self.traced_scopes:
            scope.observer = trace
        try:
            step()
        finally:
            for scope in self.traced_scopes:
                scope.observer = None
        # Deriving the new weights' layouts here spares the next pass from starting with that.
        for tensor in trace.written:
            _update_weight_cache(tensor)

    def _capture_pass(self, step: Step) -> _CapturedPass | _Status:
        trace = _Trace()
        try:
            launch = self._context.ops.capture(lambda: self._run_traced(step, trace))
        except BaseException as error:
            _roll_back(trace)
            if not isinstance(error, Exception):
                raise
            # The eager pass that follows reports bad input.
            if not (isinstance(error, NotCapturableError | CaffeError) or self._has_warned):
                log.warning("a pass could not be captured, so it will be slower: %s", error)
                self._has_warned = True
            return _Status.NOT_CAPTURABLE
        return _CapturedPass(launch, trace)


def _get_state(tensor: Tensor) -> _TensorState:
    return _TensorState(
        tensor.shape, tensor.row_count, tensor.is_host_current, tensor.is_device_current
    )


def _set_state(tensor: Tensor, state: _TensorState) -> None:
    if tensor.shape != state.shape:
        tensor.set_shape(state.shape)
    tensor.row_count = state.row_count
    tensor.is_host_current = state.is_host_current
    tensor.is_device_current = state.is_device_current
    tensor.version += 1


def _roll_back(trace: _Trace) -> None:
    """Restore the tensors' states after a failed capture, whose device calls never ran."""
    for tensor, state in trace.initial_states.items():
        _set_state(tensor, state)
        if tensor.is_host_current:
            tensor.is_device_current = False


def _upload_host_changes(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.is_host_current and not tensor.is_device_current:
            tensor.read()
        if tensor.weight_cache and not tensor.weight_cache.is_up_to_date(tensor.version):
            _update_weight_cache(tensor)


def _update_weight_cache(tensor: Tensor) -> None:
    if tensor.weight_cache and not tensor.is_cleared:
        tensor.get_weight_cache().update_derived()
