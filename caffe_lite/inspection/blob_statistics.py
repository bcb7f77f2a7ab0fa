"""Statistics of every blob and gradient, from one pass that runs a layer at a time.

The field names of the dataclasses are keys of `inspect`'s JSON output.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.errors import CaffeError
from caffe_lite.proto.schema import TRAIN
from caffe_lite.runtime.graph import Node, Value
from caffe_lite.runtime.net import Net
from caffe_lite.runtime.tensor import Tensor

_CHUNK_SIZE = 1 << 18
"""The number of elements that are converted to float64 at a time."""


@dataclass
class BlobStatistics:
    """A blob's statistics after `layer` has run, which is None for an input.

    `min`, `max` and `mean` cover the finite elements. `zeros`, `nans` and `infinities` are
    fractions of all elements.
    """

    name: str
    layer: str | None
    shape: Shape
    min: float | None
    max: float | None
    mean: float | None
    zeros: float
    nans: float
    infinities: float
    gradient_norm: float | None = None


@dataclass
class ParamStatistics:
    """The L2 norms of one param blob and, unless it is frozen, of its gradient."""

    layer: str
    index: int
    shape: Shape
    norm: float
    gradient_norm: float | None


@dataclass
class NonFiniteBlob:
    """The first blob with NaN or infinity in the forward pass, or else in the backward pass."""

    name: str
    layer: str | None
    is_gradient: bool
    message: str


@dataclass
class NetStatistics:
    """The statistics of one pass through a net."""

    blobs: list[BlobStatistics] = field(default_factory=list)
    params: list[ParamStatistics] = field(default_factory=list)
    """Empty unless the net ran backward."""
    loss: float | None = None
    gradient_norm: float | None = None
    first_bad: NonFiniteBlob | None = None
    error: str | None = None
    """The error that a layer raised. The statistics end before that layer."""


def is_training_net(net: Net) -> bool:
    """Return whether `net` has a loss to backpropagate.

    A loss_weight alone is not enough: the MATLAB release's test nets give their outputs one.
    """
    has_loss_layer = any(node.layer.is_loss for node in net.graph.nodes)
    return (has_loss_layer or net.context.phase == TRAIN) and bool(net.loss_names)


def collect_statistics(net: Net) -> NetStatistics:
    """Run `net` forward, and backward if it is a training net, and measure each blob.

    `net` must not have run before, and must keep all its blobs.
    """
    statistics = NetStatistics()
    by_value: dict[Value, BlobStatistics] = {}
    try:
        with net.use_device(), np.errstate(all="ignore"):
            for value in _step_forward(net):
                blob = _measure_blob(value, net.blobs[value.name].values)
                by_value[value] = blob
                if (blob.nans or blob.infinities) and not statistics.first_bad:
                    statistics.first_bad = _describe_non_finite_value(value)
            if is_training_net(net):
                statistics.loss = float(net.losses.read_host().sum())
                for value in _step_backward(net):
                    norm = _compute_norm(net.blobs[value.name].gradients)
                    by_value[value].gradient_norm = norm
                    if not math.isfinite(norm) and not statistics.first_bad:
                        statistics.first_bad = _describe_non_finite_gradient(value)
                _measure_params(net, statistics)
    except CaffeError as error:
        statistics.error = str(error)
    statistics.blobs = list(by_value.values())
    return statistics


def _step_forward(net: Net) -> Iterator[Value]:
    """Run each layer and yield its tops, before an in-place layer can overwrite them."""
    yield from net.graph.declared_inputs.values()
    for node in net.graph.nodes:
        net.context.pass_index = -1  # Every partial run belongs to the first pass.
        net.run_forward([node])
        yield from node.tops


def _step_backward(net: Net) -> Iterator[Value]:
    """Run each layer backward, and yield each value once all its consumers have added to it."""
    with_gradient: set[Value] = set()
    for node in reversed(net.graph.nodes):
        yield from (value for value in node.tops if value in with_gradient)
        if node in net.plan.propagate_down:
            net.run_backward([node])
            with_gradient.update(compress(node.bottoms, net.plan.propagate_down[node]))
    yield from (value for value in net.graph.declared_inputs.values() if value in with_gradient)


def _measure_params(net: Net, statistics: NetStatistics) -> None:
    gradient_norms = {
        blob: _compute_norm(blob.gradients)
        for node in net.plan.propagate_down
        for index, blob in enumerate(node.layer.blobs)
        if node.layer.needs_param_gradient(index)
    }
    statistics.gradient_norm = math.hypot(*gradient_norms.values()) if gradient_norms else None
    statistics.params = [
        ParamStatistics(
            name, index, blob.shape, _compute_norm(blob.values), gradient_norms.get(blob)
        )
        for name, blobs in net.params.items()
        for index, blob in enumerate(blobs)
    ]
    for param in reversed(statistics.params):
        if not math.isfinite(param.gradient_norm or 0) and not statistics.first_bad:
            name = f"{param.layer}[{param.index}]"
            message = f"The first NaN or infinity is in the gradient of param {name}."
            statistics.first_bad = NonFiniteBlob(name, param.layer, True, message)


def _iterate_chunks(tensor: Tensor) -> Iterator[np.ndarray]:
    """Yield the elements of the valid rows as flat float64 arrays, in the device's layout.

    `read_host` is avoided because it would keep a second copy of every blob.
    """
    array = tensor.read()
    if tensor.row_count is not None:
        array = array[: tensor.get_valid_shape()[0]]
    elements = tensor.ops.download(array).reshape(-1)
    for start in range(0, elements.size, _CHUNK_SIZE):
        yield elements[start : start + _CHUNK_SIZE].astype(np.float64)


def _compute_norm(tensor: Tensor) -> float:
    return math.sqrt(sum(chunk @ chunk for chunk in _iterate_chunks(tensor)))


def _measure_blob(value: Value, tensor: Tensor) -> BlobStatistics:
    minimum = math.inf
    maximum = -math.inf
    finite_sum = 0.0
    finite_count = nan_count = zero_count = 0
    for chunk in _iterate_chunks(tensor):
        if not math.isfinite(chunk.sum()):
            nan_count += int(np.isnan(chunk).sum())
            chunk = chunk[np.isfinite(chunk)]
        minimum = float(chunk.min(initial=minimum))
        maximum = float(chunk.max(initial=maximum))
        finite_sum += float(chunk.sum())
        finite_count += chunk.size
        zero_count += int(np.count_nonzero(chunk == 0))
    shape = tensor.get_valid_shape()
    element_count = math.prod(shape)
    divisor = max(element_count, 1)
    return BlobStatistics(
        name=value.name,
        layer=_get_producer_name(value),
        shape=shape,
        min=minimum if finite_count else None,
        max=maximum if finite_count else None,
        mean=finite_sum / finite_count if finite_count else None,
        zeros=zero_count / divisor,
        nans=nan_count / divisor,
        infinities=(element_count - finite_count - nan_count) / divisor,
    )


def _describe_non_finite_value(value: Value) -> NonFiniteBlob:
    node = value.producer
    if node is None:
        origin = "an input"
    elif all(math.isfinite(_compute_norm(blob.values)) for blob in node.layer.blobs):
        origin = f"from {_describe_layer(node)}, whose bottoms and weights are finite"
    else:
        origin = f"from {_describe_layer(node)}, whose weights are not finite"
    message = f"The first NaN or infinity is in blob '{value.name}', {origin}."
    return NonFiniteBlob(value.name, _get_producer_name(value), False, message)


def _describe_non_finite_gradient(value: Value) -> NonFiniteBlob:
    origin = " or ".join(map(_describe_layer, value.consumers))
    message = f"The first NaN or infinity is in the gradient of blob '{value.name}', from {origin}."
    return NonFiniteBlob(value.name, _get_producer_name(value), True, message)


def _get_producer_name(value: Value) -> str | None:
    return value.producer.layer.name if value.producer else None


def _describe_layer(node: Node) -> str:
    return f"layer '{node.layer.name}' at {node.location}"
