"""The registry of ONNX converters, and the argument that a converter receives."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.export.builder import GraphBuilder, Symbol


@dataclass(frozen=True)
class LayerCall:
    """One layer of a net, applied to the symbols of its bottoms."""

    builder: GraphBuilder
    layer: Any
    """An instance of the class that is registered for the layer's type."""
    bottoms: list[Symbol]
    bottom_shapes: list[Shape]
    """The shapes for the net's declared inputs. At run time, only the ranks and the sizes that the
    weights determine are certain to be the same."""
    top_shapes: list[Shape]
    is_per_roi: bool
    """Whether the first bottom has one row of a fixed shape per RoI. There may be no rows."""

    @property
    def x(self) -> Symbol:
        """The first bottom."""
        return self.bottoms[0]

    @property
    def shape(self) -> Shape:
        """The declared shape of the first bottom."""
        return self.bottom_shapes[0]

    @property
    def rank(self) -> int:
        """The number of axes of the first bottom."""
        return len(self.shape)

    def read_params(self) -> list[np.ndarray]:
        """Return the layer's param blobs as float32 arrays, in Caffe's layout."""
        return [blob.values.read_host() for blob in self.layer.blobs]

    def add_params(self, trailing_axis_count: int = 0) -> list[Symbol]:
        """Add the layer's param blobs as constants, with trailing axes of size 1 for broadcasting.

        Layers that share a blob share its constant.
        """
        trailing_sizes = (1,) * trailing_axis_count
        return [
            self.builder.add_constant(array.reshape(array.shape + trailing_sizes), key=blob)
            for blob, array in zip(self.layer.blobs, self.read_params())
        ]


Converter = Callable[[LayerCall], Symbol | Sequence[Symbol]]
"""Returns the layer's tops. Optional tops that the prototxt omits are ignored."""

_converters: dict[str, Converter] = {}


def register_converter(*layer_types: str) -> Callable[[Converter], Converter]:
    """Return a decorator that registers a converter under the layer registry's `layer_types`."""

    def register(converter: Converter) -> Converter:
        _converters.update(dict.fromkeys(layer_types, converter))
        return converter

    return register


@functools.cache
def load_converters() -> Mapping[str, Converter]:
    """Import every module of `export.converters`, and return the converters by layer type."""
    package = importlib.import_module("caffe_lite.export.converters")
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    return _converters
