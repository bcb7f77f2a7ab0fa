"""pycaffe's Net."""

import secrets
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from caffe_lite import config
from caffe_lite.backends.ops import Ops
from caffe_lite.errors import CaffeError, format_suggestion
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TEST, TRAIN, NetState
from caffe_lite.proto.weights import LayerWeights, Weights, read_weights, write_weights
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.defaults import process_defaults
from caffe_lite.runtime.executor import Executor
from caffe_lite.runtime.extensions import extensions
from caffe_lite.runtime.graph import Graph, Node, Value
from caffe_lite.runtime.host_views import sync_views_after_pass, sync_views_before_pass
from caffe_lite.runtime.parameters import copy_weights, create_parameters, share_weights
from caffe_lite.runtime.passes.plan import create_plan
from caffe_lite.runtime.tensor import Tensor

Arrays = dict[str, np.ndarray]


class Net:
    """A net with its blobs and weights.

    As in pycaffe, it is created by `Net(prototxt, phase)`, `Net(prototxt, weights, phase)` or
    `Net(prototxt, phase, weights=path)`.

    Args:
        network_file: A prototxt, parsed or not. A `Graph` is adopted with its phase, state and
            settings, and must not be used for another net.
        level: The level for the layers' include and exclude rules.
        stages: The stages for those rules.
        state: A NetState message, which replaces `level` and `stages`.
        cfg: The settings, which the net copies. The default is the process-wide `cfg`, over the
            edits in the py-faster-rcnn checkout that the prototxt belongs to.
        device: The device. By default, the net follows the process-wide mode.
        seed: The random seed. By default, the net follows `set_random_seed`.
        keep: The intermediate blobs that the caller will read. All others may then share memory,
            and are missing from `blobs`.
    """

    def __init__(
        self,
        network_file: PathLike | NetDefinition | Graph,
        *weights_and_phase: Any,
        phase: int | None = None,
        weights: PathLike | None = None,
        level: int | None = None,
        stages: Sequence[str] | None = None,
        state: Any = None,
        cfg: config.Config | None = None,
        device: Ops | None = None,
        seed: int | None = None,
        keep: Collection[str] | None = None,
    ) -> None:
        for argument in weights_and_phase:
            if argument in (TRAIN, TEST):
                phase = argument
            else:
                weights = argument
        if isinstance(network_file, Graph):
            graph = network_file
            if cfg is not None:
                graph.context.cfg = cfg.copy()
        else:
            state = state or NetState(level=level, stage=stages)
            graph = _build_graph(network_file, phase, state, cfg)
        self.graph = graph
        self.context = graph.context
        self.info = ModelInfo()
        self._fixed_device = device
        self._seed_version = process_defaults.seed_version if seed is None else None
        self._is_device_active = False
        self._weight_sources: list[Net] = []
        _initialize_context(self.context, device or process_defaults.get_ops(), seed)

        # As in py-faster-rcnn, a data-dependent blob has one row until the first pass.
        self.plan = create_plan(graph, graph.infer_shapes(row_count=1))
        for extension in extensions:
            extension.check_graph(graph, self.plan.shapes)
        self._executor = Executor(graph, self.plan, keep)
        self.capture_cache = self._executor.capture_cache
        self.losses = self._executor.losses
        self.loss_names = [value.name for value in self._executor.loss_values]
        self.parameters = create_parameters(graph)
        self._create_pycaffe_attributes()
        for node in graph.nodes:
            node.layer.initialize_tops([self._executor.blobs[top.name] for top in node.tops])
        if weights is not None:
            self.copy_from(weights)

    def _create_pycaffe_attributes(self) -> None:
        graph = self.graph
        layers = [node.layer for node in graph.nodes]
        self.name: str = graph.definition.message.name
        self.inputs = graph.inputs
        self.outputs = graph.outputs
        self.blobs = OrderedDict(self._executor.readable_blobs)
        self.params = OrderedDict((layer.name, layer.blobs) for layer in layers if layer.blobs)
        self.layers = [layer.pycaffe_layer for layer in layers]
        self.layer_dict = OrderedDict((layer.name, layer.pycaffe_layer) for layer in layers)
        self.top_names = OrderedDict((layer.name, list(layer.spec.top)) for layer in layers)
        self.bottom_names = OrderedDict((layer.name, list(layer.spec.bottom)) for layer in layers)
        self.blob_loss_weights = OrderedDict(
            (name, value.loss_weight) for name, value in graph.latest_values.items()
        )
        # pycaffe scripts use these names, and `_forward` and `_backward`, despite the underscore.
        self._layer_names = [layer.name for layer in layers]
        self._blob_names = list(self.blobs)
        self._blobs = list(self.blobs.values())

    @property
    def cfg(self) -> config.Config:
        """This net's settings. A change applies from the next pass on."""
        return self.context.cfg

    # pycaffe's passes

    def forward(
        self,
        blobs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **inputs: Any,
    ) -> Arrays:
        """Run the layers from `start` to `end`, and return the outputs and the named `blobs`.

        Each of `inputs` is copied into the input blob of that name, which takes the array's shape
        if the numbers of axes are equal. With `end`, the outputs are that layer's tops.
        """
        nodes = self._select_nodes(start, end)
        for name, array in inputs.items():
            _check_name(name, self.inputs, "an input")
            blob = self.blobs[name]
            if np.ndim(array) == len(blob.shape):
                blob.resize(np.shape(array))
            _assign_array(blob.values, array, name)
        self.run_forward(nodes)
        names = self.outputs if end is None else [top.name for top in nodes[-1].tops]
        return {name: self._get_blob(name).data for name in (*names, *(blobs or ()))}

    def backward(
        self,
        diffs: Sequence[str] | None = None,
        start: str | None = None,
        end: str | None = None,
        **output_diffs: Any,
    ) -> Arrays:
        """Run back from `start` to `end`, and return the inputs' diffs and the named `diffs`.

        Each of `output_diffs` is first copied into the diff of the blob of that name. With `end`,
        the inputs are that layer's bottoms.
        """
        nodes = self._select_nodes(end, start)
        for name, array in output_diffs.items():
            _assign_array(self._get_blob(name).gradients, array, name)
        self.run_backward(nodes)
        names = self.inputs if end is None else [bottom.name for bottom in nodes[0].bottoms]
        return {name: self._get_blob(name).diff for name in (*names, *(diffs or ()))}

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: Any) -> Arrays:
        """Run `forward` over any number of rows, in batches of the inputs' current size."""
        outputs = [
            _copy_valid_rows(self.forward(blobs, **batch), batch_size, row_count)
            for batch, batch_size, row_count in self._split_into_batches(inputs)
        ]
        return _concatenate_batches(outputs)

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **arrays: Any
    ) -> tuple[Arrays, Arrays]:
        """Run `forward` and `backward` in batches. `arrays` are the inputs and the output diffs."""
        outputs = []
        gradients = []
        for batch, batch_size, row_count in self._split_into_batches(arrays):
            inputs = {name: batch.pop(name) for name in self.inputs if name in batch}
            batch_outputs = self.forward(blobs, **inputs)
            batch_gradients = self.backward(diffs, **batch)
            outputs.append(_copy_valid_rows(batch_outputs, batch_size, row_count))
            gradients.append(_copy_valid_rows(batch_gradients, batch_size, row_count))
        return _concatenate_batches(outputs), _concatenate_batches(gradients)

    def reshape(self) -> None:
        """Propagate the inputs' shapes through the net. `forward` does this too."""
        with self.use_device():
            for node in self.graph.nodes:
                self._executor.resize_tops(node)

    def _forward(self, start: int, end: int) -> float:
        self.run_forward(self.graph.nodes[start : end + 1])
        return float(self.losses.read_host().sum())

    def _backward(self, start: int, end: int) -> None:
        self.run_backward(self.graph.nodes[end : start + 1])

    def _get_blob(self, name: str) -> Blob:
        _check_name(name, self.blobs, "a blob")
        return self.blobs[name]

    def _get_layer_index(self, name: str) -> int:
        _check_name(name, self._layer_names, "a layer")
        return self._layer_names.index(name)

    def _select_nodes(self, first: str | None, last: str | None) -> list[Node]:
        nodes = self.graph.nodes
        start = 0 if first is None else self._get_layer_index(first)
        stop = len(nodes) if last is None else self._get_layer_index(last) + 1
        if nodes and start >= stop:
            raise CaffeError(f"layer '{first}' comes after layer '{last}'")
        return nodes[start:stop]

    def _split_into_batches(self, arrays: Arrays) -> Iterator[tuple[dict[str, Any], int, int]]:
        """Yield each batch, its size and its number of valid rows. Zeros pad the last batch."""
        blobs = [self._get_blob(name) for name in arrays]
        row_counts = {len(array) for array in arrays.values()}
        if len(row_counts) != 1 or 0 in row_counts:
            raise CaffeError("pass arrays by blob name, all with the same number of rows, above 0")
        batch_size = max(blobs[0].num, 1)
        (total_count,) = row_counts
        for start in range(0, total_count, batch_size):
            batch = {
                name: _pad_rows(array[start : start + batch_size], batch_size)
                for name, array in arrays.items()
            }
            yield batch, batch_size, min(total_count - start, batch_size)

    # Weights

    def share_with(self, other: "Net") -> None:
        """Make each layer use the weights of the layer of the same name in `other`."""
        if self._fixed_device is not other._fixed_device:
            raise CaffeError("nets that share weights must be passed the same device")
        with self.use_device(), other.use_device():  # Moves both nets to the current device.
            share_weights(self.graph, other.graph)
        for net in (other, *other._weight_sources):
            if net is not self and net not in self._weight_sources:
                self._weight_sources.append(net)
                self.capture_cache.traced_scopes.append(net.context)
        self.capture_cache.clear()

    def clear_param_diffs(self) -> None:
        """Set the gradients of all weights to zero."""
        with self.use_device():
            for parameter in self.parameters:
                parameter.blob.gradients.clear()

    def copy_from(self, source: PathLike | Weights) -> list[str]:
        """Load the weights of the layers whose names match, and return those names."""
        weights = source if isinstance(source, Weights) else read_weights(source)
        copied_names = copy_weights(self.graph, weights)
        if copied_names:
            # `info` describes the heads, which come last. Loading only a backbone leaves it alone.
            includes_last_layer = next(reversed(self.params)) in copied_names
            if includes_last_layer or weights.info != ModelInfo():
                self.info = replace(weights.info)
        return copied_names

    load_hdf5 = copy_from

    def get_weights(self, with_diffs: bool = False) -> Weights:
        """Return every layer's weights, as views that must only be read."""
        stored_layers = []
        for node in self.graph.nodes:
            layer = node.layer
            if not layer.blobs and layer.name in self.params:
                continue  # Weights are stored by name, and another layer of this name has some.
            values = [blob.values.read_host() for blob in layer.blobs]
            diffs = [blob.gradients.read_host() for blob in layer.blobs] if with_diffs else []
            stored_layers.append(LayerWeights(layer.name, layer.type, values, diffs, layer.spec))
        return Weights(stored_layers, self.info, self.name)

    def save(self, path: PathLike) -> None:
        """Write the weights as a caffemodel, or as HDF5 if `path` ends in .h5."""
        write_weights(path, self.get_weights(), hdf5=str(path).endswith(".h5"))

    def save_hdf5(self, path: PathLike) -> None:
        """Write the weights as HDF5."""
        write_weights(path, self.get_weights(), hdf5=True)

    # Diagnosis

    def find_non_finite_layer(self) -> str | None:
        """Return the name of the first layer with a NaN or infinite weight, or else None."""
        for name, blobs in self.params.items():
            if not all(_is_finite(blob.values.read_host()) for blob in blobs):
                return str(name)
        return None

    def find_non_finite_blob(self, pass_index: int) -> Value | None:
        """Repeat a forward pass layer by layer, and return the first top that is not finite."""
        for node in self.graph.nodes:
            self.context.pass_index = pass_index - 1
            self.run_forward([node])
            for top in node.tops:
                if not _is_finite(self._executor.blobs[top.name].values.read_host()):
                    return top
        return None

    # Passes that leave their results on the device

    def run_forward(self, nodes: list[Node] | None = None) -> None:
        """Run the next forward pass over `nodes`, which default to all of the graph's."""
        with self.use_device():
            self.context.pass_index += 1
            self._executor.forward(self.graph.nodes if nodes is None else nodes)

    def run_backward(self, nodes: list[Node] | None = None) -> None:
        """Run a backward pass over `nodes`, which default to all of the graph's."""
        with self.use_device():
            self._executor.backward(self.graph.nodes if nodes is None else nodes)

    def add_backward_hook(self, node: Node, hook: Callable[[], None]) -> None:
        """Call `hook` whenever a complete backward pass has run `node`. Add it before any pass."""
        self._executor.add_backward_hook(node, hook)

    @contextmanager
    def use_device(self) -> Iterator[Ops]:
        """Activate and yield the net's device. Calls may be nested.

        The outermost call applies changes of the process-wide device, seed and settings, and
        synchronizes the arrays that users hold.
        """
        if self._is_device_active:
            yield self.context.ops
            return
        sync_views_before_pass(self.context)
        self._follow_process_defaults()
        ops = self.context.ops
        self._is_device_active = True
        try:
            with ops.activate(), ExitStack() as source_devices:
                for net in self._weight_sources:
                    source_devices.enter_context(net.use_device())
                yield ops
                sync_views_after_pass(self.context)
        except MemoryError:
            path = self.graph.definition.location.path
            raise CaffeError(f"{path}: {ops.describe_out_of_memory()}") from None
        finally:
            self._is_device_active = False

    def _follow_process_defaults(self) -> None:
        context = self.context
        if context.cfg is config.cfg:
            for extension in extensions:
                extension.refresh_shared_settings(context)
        ops = self._fixed_device or process_defaults.get_ops()
        if ops is not context.ops:
            self._executor.move_to_device(ops)
        is_reseeded = self._seed_version not in (None, process_defaults.seed_version)
        if is_reseeded and process_defaults.seed is not None:
            self._seed_version = process_defaults.seed_version
            context.seed = process_defaults.seed
            context.pass_index = -1


def _build_graph(
    source: PathLike | NetDefinition, phase: int | None, state: Any, cfg: config.Config | None
) -> Graph:
    if phase not in (TRAIN, TEST):
        raise CaffeError("Net needs a phase: caffe_lite.TRAIN or caffe_lite.TEST")
    definition = source if isinstance(source, NetDefinition) else NetDefinition.read(source)
    if cfg is not None and cfg is not config.cfg:
        return Graph(definition, Context(phase, cfg.copy()), state)
    shares_settings = process_defaults.is_pycaffe_script
    context = Context(phase, config.cfg if shares_settings else config.cfg.copy())
    for extension in extensions:
        if shares_settings:
            extension.refresh_shared_settings(context)
        extension.complete_settings(context, definition)
    return Graph(definition, context, state)


def _initialize_context(context: Context, ops: Ops, seed: int | None) -> None:
    context.ops = ops
    # Inferring the shapes of an adopted graph may have set up users' layers on another device.
    for tensor in context.tensors:
        if tensor.ops is not ops:
            tensor.move_to_scope_device()
    if seed is None:
        seed = process_defaults.seed
    context.seed = secrets.randbits(63) if seed is None else seed


def _check_name(name: str, valid_names: Collection[str], description: str) -> None:
    if name not in valid_names:
        hint = format_suggestion(name, valid_names)
        raise CaffeError(f"'{name}' is not {description} of this net.{hint}")


def _assign_array(tensor: Tensor, array: Any, blob_name: str) -> None:
    """Copy `array` into `tensor`. Their shapes may differ only by axes of size 1."""
    shape = tensor.get_valid_shape()
    if np.squeeze(array).shape != tuple(size for size in shape if size != 1):
        raise CaffeError(
            f"blob '{blob_name}' has shape {shape}, but the array has shape {np.shape(array)}"
        )
    tensor.assign(np.reshape(array, shape))


def _is_finite(array: np.ndarray) -> bool:
    """Test only the extremes, which needs no temporary as large as the array."""
    return bool(np.isfinite([array.min(initial=0), array.max(initial=0)]).all())


def _pad_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    padding = [(0, 0)] * np.ndim(rows)
    padding[0] = (0, row_count - len(rows))
    return np.pad(rows, padding)


def _copy_valid_rows(arrays: Arrays, batch_size: int, row_count: int) -> Arrays:
    """Copy a batch's results, which the next batch overwrites. A scalar counts as one row."""
    copies = {name: np.array(array, ndmin=1) for name, array in arrays.items()}
    return {
        name: array[:row_count] if len(array) == batch_size else array
        for name, array in copies.items()
    }


def _concatenate_batches(batches: list[Arrays]) -> Arrays:
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
