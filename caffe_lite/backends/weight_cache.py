"""A cache of one parameter blob in the layouts and dtypes that a backend's kernels read."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from caffe_lite.backends.device import FLOAT32, Array, Buffer, Device, Shape

Derive = Callable[[Array], None]
"""A function that fills its argument from the current weights."""

_LOW_PRECISION = "low_precision"


class _Entry(NamedTuple):
    array: Array
    derive: Derive


class WeightCache:
    """The float32 master weights, in Caffe's layout, and the arrays that are derived from them."""

    def __init__(self, ops: Device) -> None:
        self.ops = ops
        self.weights: Array = None
        self._version = -1
        self._entries: dict[Hashable, _Entry] = {}
        self._stale_keys: set[Hashable] = set()

    def set_weights(self, weights: Array, version: int) -> None:
        """Set the master weights. A different `version` marks all derived arrays as stale."""
        if version != self._version:
            self._stale_keys = set(self._entries)
        self.weights = weights
        self._version = version

    def get_derived(
        self, key: Hashable, shape: Shape, derive: Derive, dtype: Any = FLOAT32
    ) -> Array:
        """Return the array cached under `key`, calling `derive` first if it is new or stale."""
        if key not in self._entries:
            self._entries[key] = _Entry(Buffer(self.ops).view(shape, dtype), derive)
            self._stale_keys.add(key)
            # An update that was captured earlier would not refresh the new array.
            self.ops.capture_generation += 1
        array = self._entries[key].array
        if key in self._stale_keys:
            derive(array)
            self._stale_keys.remove(key)
        return array

    def is_up_to_date(self, version: int) -> bool:
        """Return whether every derived array matches `version` of the weights."""
        return version == self._version and not self._stale_keys

    def update_derived(self) -> None:
        """Recompute the stale arrays."""
        for key, entry in self._entries.items():
            self.get_derived(key, entry.array.shape, entry.derive)

    def mark_up_to_date(self, version: int) -> None:
        """Record that a replayed graph has changed the weights and all derived arrays."""
        self._version = version
        self._stale_keys = set()

    def get_as_dtype(self, dtype: Any) -> Array:
        """Return the weights in their own shape, in float32 or the device's `compute_dtype`."""
        if dtype == FLOAT32:
            return self.weights
        return self.get_derived(_LOW_PRECISION, self.weights.shape, self._convert_weights, dtype)

    def get_low_precision_for_write(self) -> Array | None:
        """Return the low-precision copy, if there is one, to a caller that will update it."""
        self._stale_keys.discard(_LOW_PRECISION)
        entry = self._entries.get(_LOW_PRECISION)
        return entry.array if entry else None

    def get_channels_last(self, dtype: Any, padded_channel_count: int = 0) -> Array:
        """Return (K, C, kernel_h, kernel_w) filters as (K, kernel_h * kernel_w, C) in `dtype`.

        The last axis is padded with zeros if `padded_channel_count` exceeds C.
        """
        shape = self._get_channels_last_shape()
        filter_count, tap_count, channel_count = shape
        width = max(padded_channel_count, channel_count)
        if width == channel_count and 1 in (tap_count, channel_count):
            return self.get_as_dtype(dtype).reshape(shape)

        def derive(out: Array) -> None:
            if width == channel_count:
                self._transpose_filters(out)
            else:
                unpadded = self.ops.empty(shape)
                self._transpose_filters(unpadded)
                self.ops.copy(unpadded, out)

        return self.get_derived((dtype, width), (filter_count, tap_count, width), derive, dtype)

    def get_temporary_channels_last(self) -> Array:
        """Return `get_channels_last(FLOAT32)`, in a workspace unless that array is already cached.

        Inference thus keeps no extra copy, and training, which has one, transposes only once.
        """
        shape = self._get_channels_last_shape()
        _, tap_count, channel_count = shape
        if 1 in (tap_count, channel_count) or (FLOAT32, channel_count) in self._entries:
            return self.get_channels_last(FLOAT32)
        out = self.ops.get_workspace("taps", shape)
        self._transpose_filters(out)
        return out

    def _get_channels_last_shape(self) -> Shape:
        filter_count, channel_count = self.weights.shape[:2]
        return filter_count, self.weights.size // (filter_count * channel_count), channel_count

    def _transpose_filters(self, out: Array) -> None:
        filter_count, tap_count, channel_count = out.shape
        self.ops.transpose(self.weights.reshape(filter_count, channel_count, tap_count), out)

    def _convert_weights(self, out: Array) -> None:
        self.ops.copy(self.weights, out)
