"""An array that is synchronized between the device's layout and Caffe's layout on the host."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakSet

import numpy as np

from caffe_lite.backends.device import FLOAT32, Array, Buffer, Shape
from caffe_lite.backends.ops import Ops
from caffe_lite.backends.weight_cache import WeightCache


class TensorObserver(Protocol):
    """A listener that is told of each use of a tensor on the device, before the use."""

    def record_access(
        self, tensor: "Tensor", *, reads: bool = False, writes: bool = False, resizes: bool = False
    ) -> None: ...


@dataclass(eq=False)
class TensorScope:
    """The device and the bookkeeping that the tensors of one net share."""

    ops: Ops = field(init=False, repr=False)
    """The device. It is unset for a graph that is only inspected."""
    tensors: "WeakSet[Tensor]" = field(init=False, default_factory=WeakSet)
    """All live tensors, so that they can follow the net to another device."""
    observer: TensorObserver | None = field(init=False, default=None)
    """Set during a pass that may be captured."""
    host_views: "defaultdict[Tensor, WeakSet[object]]" = field(
        init=False, default_factory=lambda: defaultdict(WeakSet)
    )
    """The arrays that users may still hold, by tensor. See `runtime.host_views`."""

    @property
    def has_device(self) -> bool:
        """Whether `ops` is set."""
        return hasattr(self, "ops")


class Tensor:
    """The values or the gradients of a blob, with a device copy and a host copy.

    Layers call `read`, `write` and `modify`, which return the device array. That array is
    channels-last, (N, H, W, C), for a 4-D activation, and otherwise in Caffe's order. The host
    array is always in Caffe's order. Each copy is updated only when it is requested, and a tensor
    with no current copy is all zeros.

    Attributes:
        shape: The shape in Caffe's order. With a `row_count`, the first axis is a capacity.
        channels_last: Whether the device array is (N, H, W, C).
        row_count: A (1,) tensor with the number of valid rows, or None if all rows are valid.
        low_precision: Whether the device array has the device's compute dtype, which may be bf16.
        version: A counter that changes whenever the values may have changed.
        weight_cache: The layouts and dtypes derived from the values, once any are requested.
    """

    def __init__(
        self,
        scope: TensorScope,
        shape: Shape = (),
        is_activation: bool = True,
        dtype: Any = FLOAT32,
    ) -> None:
        self.scope = scope
        self.ops = scope.ops
        self._is_activation = is_activation
        self.set_shape(shape)
        self.row_count: Tensor | None = None
        self.low_precision = False
        self.version = 0
        self.buffer = Buffer(scope.ops)
        self.weight_cache: WeightCache | None = None
        self.is_host_current = False
        self.is_device_current = False
        self._host_storage = np.empty(0, dtype)
        scope.tensors.add(self)

    @property
    def is_cleared(self) -> bool:
        """Whether the tensor is all zeros, without any memory having been written."""
        return not (self.is_host_current or self.is_device_current)

    def get_valid_shape(self) -> Shape:
        """Return the shape without padding rows. With a `row_count`, this waits for the device."""
        if self.row_count is None:
            return self.shape
        return (int(self.row_count.read_host()[0]), *self.shape[1:])

    def set_shape(self, shape: Shape) -> None:
        """Set `shape` and the layout that follows from it, and change nothing else."""
        self.shape = shape
        self.channels_last = self._is_activation and len(shape) == 4
        self._device_shape = (shape[0], *shape[2:], shape[1]) if self.channels_last else shape
        # With one channel or one pixel, both layouts order the elements in the same way.
        self._is_permuted = self.channels_last and shape[1] > 1 and shape[2] * shape[3] > 1

    def resize(self, shape: Shape, row_count: "Tensor | None" = None) -> None:
        """Set the shape of a tensor that is about to be rewritten. A new shape clears it."""
        if self.scope.observer:
            self.scope.observer.record_access(self, resizes=True)
        if shape != self.shape:
            self.set_shape(shape)
            self.is_host_current = self.is_device_current = False
            self.version += 1
        self.row_count = row_count

    def reshape(self, shape: Shape) -> None:
        """Set the shape as Caffe does: the values keep their flat order unless the size grows."""
        old_shape = self.get_valid_shape()
        if shape == old_shape and self.row_count is None:
            return
        size = math.prod(shape)
        if size > math.prod(old_shape) or self.is_cleared:
            self.resize(shape)
            return
        values = self.read_host().reshape(-1)[:size]
        self.resize(shape)
        self.assign(values.reshape(shape))

    def clear(self) -> None:
        """Set all values to zero, at no cost until they are read."""
        if self.scope.observer:
            self.scope.observer.record_access(self, writes=True)
        self.is_host_current = self.is_device_current = False
        self.version += 1

    def move_to_scope_device(self) -> None:
        """Move the valid rows to the scope's device, after `scope.ops` has changed."""
        values = None if self.is_cleared else self.read_host().copy()
        self.resize(self.get_valid_shape())
        self.ops = self.scope.ops
        self.buffer = Buffer(self.ops)
        self.weight_cache = None
        self.clear()
        if values is not None:
            self.assign(values)

    # Device access

    def read(self) -> Array:
        """Return the device array, for reading."""
        if self.scope.observer:
            self.scope.observer.record_access(self, reads=True, writes=self.is_cleared)
        array = self._get_device_array()
        if not self.is_device_current:
            if not self.is_host_current or self.row_count is not None:
                array.fill(0)
            if self.is_host_current and not self._is_aliased:
                self._upload(array)
            self.is_device_current = True
        return array

    def write(self) -> Array:
        """Return the device array, for a caller that will overwrite all of it."""
        if self.scope.observer:
            self.scope.observer.record_access(self, writes=True)
        self.is_device_current = True
        self.is_host_current = False
        self.version += 1
        return self._get_device_array()

    def modify(self) -> Array:
        """Return the device array, for reading and writing."""
        array = self.read()
        if self.scope.observer:
            self.scope.observer.record_access(self, writes=True)
        self.is_host_current = False
        self.version += 1
        return array

    def get_accumulator(self) -> tuple[Array, bool]:
        """Return the device array, and whether the caller must add to it instead of overwriting."""
        if self.scope.observer:
            self.scope.observer.record_access(self, reads=True)
        if self.is_cleared:
            return self.write(), False
        return self.modify(), True

    def read_row_count(self) -> Array | None:
        """Return the (1,) device array with the number of valid rows, or None if all are valid."""
        return None if self.row_count is None else self.row_count.read()

    def get_weight_cache(self) -> WeightCache:
        """Return the values, for reading, with the layouts that the backend derives from them."""
        cache = self.weight_cache
        if cache is None:
            cache = self.weight_cache = WeightCache(self.ops)
        elif self.ops.on_host and self.is_device_current and cache.is_up_to_date(self.version):
            return cache
        cache.set_weights(self.read(), self.version)
        return cache

    def read_nchw(self) -> Array:
        """Return a device array in Caffe's order, for reading. It may be a temporary copy."""
        if not self._is_permuted:
            return self.read().reshape(self.shape)
        nhwc = self.read()
        nchw = self.ops.empty(self.shape, nhwc.dtype)
        self._transpose_to_nchw(nhwc, nchw)
        return nchw

    @contextmanager
    def write_nchw(self) -> Iterator[Array]:
        """Yield a device array in Caffe's order, for a caller that will overwrite all of it."""
        if self._is_permuted:
            nchw = self.ops.empty(self.shape, self._get_device_array().dtype)
            yield nchw
            self._transpose_to_nhwc(nchw, self.write())
        else:
            yield self.write().reshape(self.shape)

    def copy_from_nchw(self, source: Array) -> None:
        """Copy the values from a device array in Caffe's order."""
        if self._is_permuted:
            self._transpose_to_nhwc(source, self.write())
        else:
            self.ops.copy(source, self.write())

    # Host access

    def read_host(self) -> np.ndarray:
        """Return the valid rows in Caffe's order, for reading. This may wait for the device."""
        array = self._get_host_array()
        if not self.is_host_current:
            if not self.is_device_current:
                array.fill(0)
            elif not self._is_aliased:
                self._download(array)
            self.is_host_current = True
        return array

    def read_host_if_available(self) -> np.ndarray | None:
        """Return what `read_host` does, or None if that would wait for a GPU."""
        is_count_on_host = self.row_count is None or self.row_count.is_host_current
        if self.ops.on_host or (self.is_host_current and is_count_on_host):
            return self.read_host()
        return None

    def assign(self, values: np.ndarray) -> None:
        """Overwrite the valid rows with a host array in Caffe's order, which is broadcast."""
        self._get_host_array()[...] = values
        self.is_host_current = True
        self.mark_host_modified()

    def assign_if_changed(self, values: Any) -> None:
        """Take the shape and the contents of `values`. Equal values cause no new upload."""
        array = np.asarray(values, self._host_storage.dtype)
        if self.is_host_current:
            current = self._get_host_array()
            if current.shape == array.shape and current.tobytes() == array.tobytes():
                return
        self.resize(array.shape)
        self.assign(array)

    def mark_host_modified(self) -> None:
        """Invalidate the device copy, because the current host copy may have been written to."""
        self.is_device_current = False
        self.version += 1

    # Layout

    @property
    def _is_aliased(self) -> bool:
        """Whether the device array and the host array are the same memory."""
        return self.ops.on_host and not self._is_permuted

    def _get_device_array(self) -> Array:
        dtype = self.ops.compute_dtype if self.low_precision else self._host_storage.dtype
        return self.buffer.view(self._device_shape, dtype)

    def _get_host_array(self) -> np.ndarray:
        if self._is_aliased:
            return np.asarray(self._get_device_array()).reshape(self.shape)
        shape = self.get_valid_shape()
        size = math.prod(shape)
        if self._host_storage.size < size:
            self._host_storage = np.zeros(size, self._host_storage.dtype)
        return self._host_storage[:size].reshape(shape)

    def _upload(self, device_array: Array) -> None:
        host_array = self._get_host_array()
        valid_rows = device_array if self.row_count is None else device_array[: len(host_array)]
        if self._is_permuted:
            nchw = host_array if self.ops.on_host else self.ops.to_device(host_array)
            self._transpose_to_nhwc(nchw, valid_rows)
        else:
            self.ops.upload(host_array.reshape(valid_rows.shape), valid_rows)

    def _download(self, host_array: np.ndarray) -> None:
        with self.ops.activate():
            nchw = self.read_nchw()
            valid_rows = nchw if self.row_count is None else nchw[: len(host_array)]
            host_array[...] = self.ops.download(valid_rows)

    def _transpose_to_nchw(self, nhwc: Array, out: Array) -> None:
        _, channel_count, height, width = self.shape
        self.ops.transpose(
            nhwc.reshape(len(out), height * width, channel_count),
            out.reshape(len(out), channel_count, height * width),
        )

    def _transpose_to_nhwc(self, nchw: Array, out: Array) -> None:
        _, channel_count, height, width = self.shape
        self.ops.transpose(
            nchw.reshape(len(out), channel_count, height * width),
            out.reshape(len(out), height * width, channel_count),
        )
