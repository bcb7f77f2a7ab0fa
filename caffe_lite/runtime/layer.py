"""The contract between the runtime and a layer type."""

import math
from collections.abc import Collection, Sequence
from enum import StrEnum, auto
from typing import Any, NamedTuple

import numpy as np

from caffe_lite.backends.device import FLOAT32, Array, Shape
from caffe_lite.backends.ops import Ops
from caffe_lite.backends.ops.convolution import Window
from caffe_lite.backends.ops.epilogue import Activation
from caffe_lite.errors import LayerError
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.context import Context, derive_rng_key
from caffe_lite.runtime.tensor import Tensor

ANY_COUNT = range(1 << 16)
ONE_OR_MORE = ANY_COUNT[1:]
FORWARD_REQUIRED_MESSAGE = "backward() needs a forward() first, with these shapes"


class FusionRole(StrEnum):
    """The in-place operations that the kernel of a preceding layer can perform."""

    NONE = auto()
    """A layer that always runs its own kernel."""
    FROZEN_BATCH_NORM = auto()
    """A BatchNorm that uses its stored statistics."""
    PER_CHANNEL_SCALE = auto()
    """A Scale with one learned factor, and optionally one bias, for each channel."""
    RELU = auto()
    """A ReLU without a negative slope."""


class Param(NamedTuple):
    """The declaration of one of a layer's weight blobs."""

    shape: Shape
    filler: Any
    """The FillerParameter that gives the initial values."""
    filler_field: str = ""
    """The name of the filler's prototxt field, which locates errors."""


class Layer:
    """The base class of all layer types.

    A new type overrides `forward` and `backward`, `reshape` if the top's shape differs from the
    bottom's, and any other member whose default does not fit it. The runtime calls, in order:

    1. `setup`, when the graph is built.
    2. `reshape`, `declare_params` and the other static queries. They also run for a graph that
       has no device and no weights, so they must not read data or change the layer.
    3. `initialize_tops`, once, when a net has allocated its blobs.
    4. `validate_bottoms` and `forward` in each forward pass, and `backward` in each backward pass.

    Shapes are always in Caffe's order, (N, C, H, W). The arrays of a blob's `values` and
    `gradients` are on the device, where 4-D activations are channels-last, (N, H, W, C).

    To report bad input, raise a `LayerError`. The runtime adds the file, line and layer name.

    Attributes:
        spec: The layer's LayerParameter message.
        context: The settings, device and random state that all layers of the net share.
        blobs: The weights, one blob for each `Param`. The net fills this list.
        fused_layers: The following layers whose work `forward` must also do, by `fusion_role`.
            The executor sets it before each call, because a partial pass fuses fewer layers.
        pycaffe_layer: The object that `Net.layers` holds for this layer.
        setup_errors: The errors that `report_unsupported` has collected.
    """

    # Wiring

    bottom_counts: Sequence[int] = (1,)
    """The allowed numbers of bottoms."""
    top_counts: Sequence[int] = (1,)
    """The allowed numbers of tops."""
    works_in_place = False
    """Whether the first top may be the same blob as the first bottom."""
    is_loss = False
    """Whether the first top has a loss_weight of 1 unless the prototxt sets one."""
    tops_are_inputs = False
    """Whether the tops are inputs of the net, which the caller fills."""
    is_user_defined = False
    """Whether the layer runs a user's code, which may keep any array that it is passed, and whose
    top shapes are known only by running it.
    """

    # Data-dependent row counts. On a GPU, such a blob is padded to a fixed capacity, and its
    # count of valid rows stays on the device, in `Tensor.row_count`.

    manages_top_shapes = False
    """Whether `forward` resizes the tops. Otherwise the runtime applies `reshape`'s result."""
    variable_tops: Collection[int] = ()
    """The indices of the tops whose row count depends on the data. `reshape` gives the capacity."""
    counted_bottoms: Collection[int] = ()
    """The indices of the bottoms whose row count the layer reads, and the tops do not inherit."""

    # Optimization

    backward_reads_bottom = False
    """Whether `backward` reads the bottoms' values. Otherwise their memory may be reused."""
    backward_reads_top = False
    """Whether `backward` reads the tops' values. Otherwise their memory may be reused."""
    float32_bottoms: Collection[int] = ()
    """The indices of the differentiable bottoms that `supports_low_precision` does not cover."""
    replayable = False
    """Whether a GPU may replay captured device calls instead of calling `forward` and `backward`.

    Those calls must depend only on the shapes and the settings, and arrays that outlive a call
    must be saved tensors. A layer without bottoms runs before all others and is never captured.
    """
    fusion_role = FusionRole.NONE
    """This layer's operation, if the preceding layer's kernel can perform it."""
    fusible_roles: Sequence[FusionRole] = ()
    """The roles of following in-place layers that `forward` can perform, in execution order."""

    # State

    uses_rng = False
    """Whether `forward` reads `rng_key`."""
    running_decay: float | None = None
    """If the weights are running sums, the factor by which each forward pass decays them."""

    def __init__(self, spec: Any, context: Context) -> None:
        self.spec = spec
        self.name: str = spec.name
        self.type: str = spec.type
        self.context = context
        self.phase: int = spec.phase if spec.HasField("phase") else context.phase
        self.blobs: list[Blob] = []
        self.fused_layers: dict[FusionRole, Any] = {}
        self.pycaffe_layer: Any = self
        self.setup_errors: list[LayerError] = []
        self._saved_tensors: dict[str, Tensor] = {}
        self.setup()

    def __repr__(self) -> str:
        return f"<{self.type} layer {self.name!r}>"

    def setup(self) -> None:
        """Read and validate `self.spec`."""

    # Static queries. `shapes` holds the shape of each bottom.

    def reshape(self, shapes: list[Shape]) -> list[Shape]:
        """Return the shape of each top. Surplus shapes, for optional tops, are ignored."""
        return shapes[:1]

    def declare_params(self, shapes: list[Shape]) -> list[Param]:
        """Return the shape and filler of each weight blob."""
        return []

    def describe_conflict_with(self, source: "Layer") -> str | None:
        """Return an error message if `source` must not produce the first bottom, or else None."""
        return None

    def is_differentiable(self, bottom_index: int) -> bool:
        """Return whether `backward` can compute the gradient of that bottom."""
        return True

    def is_learnable(self, param_index: int) -> bool:
        """Return whether the solver updates that weight blob."""
        param_specs = self.spec.param
        return param_index >= len(param_specs) or bool(param_specs[param_index].lr_mult != 0)

    def needs_param_gradient(self, param_index: int) -> bool:
        """Return whether `backward` must compute the gradient of that weight blob.

        As in Caffe, force_backward gives frozen weights a gradient too.
        """
        return self.context.force_backward or self.is_learnable(param_index)

    def row_bottoms(self, shapes: list[Shape]) -> Collection[int]:
        """Return the indices of the bottoms whose row `i` affects only row `i` of the tops.

        Only these bottoms may carry padding rows, and only if all of them do.
        """
        return range(len(shapes))

    def summary_tops(self) -> Collection[int]:
        """Return the indices of the tops that reduce over the valid rows and carry no padding."""
        return (0,) if self.is_loss else ()

    def supports_low_precision(self, shapes: list[Shape]) -> bool:
        """Return whether the first top and the differentiable bottoms may each be bf16."""
        return False

    def count_flops(self, shapes: list[Shape], top_shapes: list[Shape]) -> int:
        """Return the floating-point operations of a forward pass. A multiply-add counts as two."""
        return 0

    def get_window(self, shapes: list[Shape]) -> Window | None:
        """Return the window of the first bottom from which one cell of the top is computed.

        Return None if the cells of the top do not correspond to positions in the bottom.
        """
        return Window(1, 1)

    # Execution

    def initialize_tops(self, top: list[Blob]) -> None:
        """Give the tops their initial values."""

    def resize_tops(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Resize the tops before each pass. Only a user-defined layer gets this call."""

    def validate_bottoms(self, bottom: list[Blob]) -> None:
        """Raise a LayerError for invalid values, such as a label that is not a class index.

        This runs before `forward`, or after its replay. It must not wait for a GPU, so it checks
        only the values that `Tensor.read_host_if_available` returns.
        """

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None:
        """Compute the tops' values from the bottoms' values."""
        raise NotImplementedError

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None:
        """Compute the gradients of the bottoms and the weights from the tops' gradients.

        Overwrite the gradient of each bottom whose `propagate_down` flag is set. Add to the
        gradient of each weight blob for which `needs_param_gradient` is true.
        """
        raise NotImplementedError

    def record_training_info(self, info: ModelInfo) -> None:
        """Record in `info` what training through this layer implies about the net's weights."""

    # Helpers for subclasses

    @property
    def ops(self) -> Ops:
        """The operations of the net's current device."""
        return self.context.ops

    @property
    def fused_activation(self) -> Activation:
        """The activation that `forward` must apply on behalf of a fused layer."""
        return Activation.RELU if FusionRole.RELU in self.fused_layers else Activation.NONE

    def report_unsupported(self, message: str, field: str = "") -> None:
        """Report, from `setup`, that the net cannot run although its shapes can be inferred."""
        self.setup_errors.append(LayerError(message, field))

    def get_saved_tensor(self, name: str, dtype: Any = FLOAT32) -> Tensor:
        """Return the layer's private tensor `name`, which persists between calls.

        The first request creates it, with `dtype` and shape (1,).
        """
        if name not in self._saved_tensors:
            self._saved_tensors[name] = Tensor(self.context, (1,), is_activation=False, dtype=dtype)
        return self._saved_tensors[name]

    def allocate_saved(self, name: str, shape: Shape, dtype: Any = FLOAT32) -> Array:
        """Return an uninitialized device array for `forward` to fill and `backward` to read."""
        tensor = self.get_saved_tensor(name, dtype)
        tensor.resize(shape)
        return tensor.write()

    def read_saved(self, name: str, shape: Shape) -> Array:
        """Return the array from `allocate_saved`, reshaped to `shape`.

        Raises:
            LayerError: No forward pass has saved an array of that size.
        """
        tensor = self.get_saved_tensor(name)
        if tensor.is_cleared or math.prod(tensor.shape) != math.prod(shape):
            raise LayerError(FORWARD_REQUIRED_MESSAGE)
        return tensor.read().reshape(shape)

    def get_constant(self, name: str, values: Any) -> Array:
        """Return `values` as a float32 device array, which is uploaded only when they change.

        The values may depend only on the prototxt and the settings.
        """
        tensor = self.get_saved_tensor(name)
        tensor.assign_if_changed(values)
        return tensor.read()

    @property
    def rng_key(self) -> Tensor:
        """The (1,) uint64 random key of the latest forward pass, if the layer `uses_rng`."""
        return self.get_saved_tensor("key", np.uint64)

    def update_rng_key(self) -> None:
        """Set `rng_key`. The executor calls this before each forward pass, outside any capture."""
        self.rng_key.assign_if_changed([self.derive_rng_key()])

    def derive_rng_key(self, purpose: str = "", pass_index: int | None = None) -> int:
        """Return 64 bits that differ for each seed, layer, `purpose` and `pass_index`.

        `pass_index` defaults to that of the current forward pass.
        """
        if pass_index is None:
            pass_index = self.context.pass_index
        return derive_rng_key(self.context.seed, pass_index, self.name, *self.spec.top, purpose)


class PlaceholderLayer(Layer):
    """The substitute for a layer that could not be built. The shapes of its tops are unknown."""

    works_in_place = True


def normalize_axis(axis: int, shape: Shape, field: str = "axis") -> int:
    """Return `axis`, which may be negative, as an index into `shape`.

    Raises:
        LayerError: The axis is out of range. The error points at the prototxt's `field`.
    """
    if not -len(shape) <= axis < len(shape):
        raise LayerError(f"{field} {axis} is out of range for a bottom of shape {shape}", field)
    return axis % len(shape)
