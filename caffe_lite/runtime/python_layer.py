"""pycaffe's Layer, the base class of users' Python layers."""

from typing import Any

from caffe_lite.proto.schema import PHASE_NAMES
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.context import Context


class Phase(int):
    """A phase whose `str` equals both its name and its number.

    Layers compare `str(self.phase)`, which is "TRAIN" in py-faster-rcnn's Caffe and "0" in BVLC's.
    """

    def __str__(self) -> str:
        return _PhaseName(PHASE_NAMES[self])


class _PhaseName(str):
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        name = self[:]  # A plain str, whose comparisons do not recurse into this method
        return other in (name, str(PHASE_NAMES.index(name)))

    def __ne__(self, other: object) -> bool:
        return not self == other


class BlobList(list[Blob]):
    """The weights of a user's layer."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def add_blob(self, *shape: int) -> None:
        """Append a blob of zeros."""
        self.append(Blob.zeros(self._context, (), is_activation=False))
        self[-1].reshape(*shape)


class Layer:
    """The base class of a layer that a prototxt names in its `python_param`.

    The constructor receives the layer's LayerParameter. See docs/python-layers.md.
    """

    type = "Python"
    param_str: str
    """The text of the prototxt's `param_str`."""
    param_str_: str
    """The same text, under its name in py-faster-rcnn's Caffe."""
    phase: int
    blobs: BlobList
    """The layer's weights, which `setup` may add to."""
    takes_batches = False
    """Whether the layer keeps the images of a detector's batch separate."""

    def __init__(self, spec: Any = None) -> None:
        pass

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Read `param_str` and create the weights. This is called once."""

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Reshape the tops. This is called after `setup` and before each `forward`."""

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Compute the tops' data from the bottoms' data."""
        raise NotImplementedError(f"{self.__class__.__name__} has no forward method")

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        """Overwrite the bottoms' diffs where `propagate_down` is set, and add to the weights'."""
        raise NotImplementedError(f"{self.__class__.__name__} has no backward method")
