"""Running a planned graph forward and backward over its blobs."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial

import numpy as np

from caffe_lite.backends.device import Shape
from caffe_lite.backends.ops import Ops
from caffe_lite.errors import LayerError
from caffe_lite.runtime.blob import Blob
from caffe_lite.runtime.capture import MAX_CACHED_PASSES, CaptureCache
from caffe_lite.runtime.graph import Graph, Node, Value
from caffe_lite.runtime.layer import FORWARD_REQUIRED_MESSAGE
from caffe_lite.runtime.passes.memory import plan_memory_sharing
from caffe_lite.runtime.passes.plan import Plan
from caffe_lite.runtime.passes.segments import Segment, split_into_segments
from caffe_lite.runtime.tensor import Tensor


class _CurrentShapes:
    """The padded shapes of some blobs, which are read anew by each iteration."""

    def __init__(self, blobs: list[Blob]) -> None:
        self._blobs = blobs

    def __iter__(self) -> Iterator[Shape]:
        return (blob.values.shape for blob in self._blobs)


class Executor:
    """The blobs of one net, and the loops that call its layers.

    If `keep` is not None, the intermediate blobs that it does not name may share memory.

    Attributes:
        blobs: All blobs, by name.
        readable_blobs: The blobs that share no memory, and so are valid after a pass.
        loss_values: The values that have a loss weight.
        losses: After a complete forward pass, the weighted sum of each of `loss_values`.
    """

    def __init__(self, graph: Graph, plan: Plan, keep: Collection[str] | None) -> None:
        self.plan = plan
        self.context = context = graph.context
        self.nodes = graph.nodes
        self.capture_cache = CaptureCache(context)

        self.blobs = {
            value.name: Blob.zeros(context, shape) for value, shape in plan.shapes.items()
        }
        self.blobs |= context.setup_blobs
        for name in plan.low_precision_blobs:
            self.blobs[name].values.low_precision = True
            self.blobs[name].gradients.low_precision = True
        self._bottom_blobs = {node: self._get_blobs(node.bottoms) for node in self.nodes}
        self._top_blobs = {node: self._get_blobs(node.tops) for node in self.nodes}
        self._error_contexts = {
            node: node.annotate_errors(_CurrentShapes(self._bottom_blobs[node]))
            for node in self.nodes
        }
        self._sharing_groups = [] if keep is None else plan_memory_sharing(graph, plan, keep)
        shared_names = {member.blob_name for group in self._sharing_groups for member in group}
        self.readable_blobs = {
            name: blob for name, blob in self.blobs.items() if name not in shared_names
        }
        self._assign_memory()

        self.loss_values = [value for value in plan.shapes if value.loss_weight]
        self.losses = Tensor(context, (len(self.loss_values),))
        for value in self.loss_values:
            self._initialize_loss_gradient(value)

        self._forward_segments = split_into_segments(self.nodes, plan)
        self._backward_hooks: dict[Node, Callable[[], None]] = {}
        self._saved_copies = {value: Tensor(context) for value in plan.overwritten_values}
        self._scratch_gradients: list[Tensor] = []
        self._shape_cache: dict[Node, tuple[list[Shape], list[Shape]]] = {}
        # The progress of a backward pass that the caller runs in several pieces
        self._backward_position = 0
        self._values_with_gradients: set[Value] = set()

    def move_to_device(self, ops: Ops) -> None:
        """Move all tensors to another device. Blobs that share memory lose their contents."""
        self.context.ops = ops
        self.capture_cache.clear()
        for name in self.blobs.keys() - self.readable_blobs.keys():
            self.blobs[name].values.clear()
            self.blobs[name].gradients.clear()
        for tensor in self.context.tensors:
            tensor.move_to_scope_device()
        self._assign_memory()

    def add_backward_hook(self, node: Node, hook: Callable[[], None]) -> None:
        """Call `hook`, outside any capture, whenever a complete backward pass has run `node`.

        All hooks must be added before the first backward pass.
        """
        self._backward_hooks[node] = hook
        self.capture_cache.capacity += MAX_CACHED_PASSES // 2  # Each hook adds a segment.

    def _get_blobs(self, values: list[Value]) -> list[Blob]:
        return [self.blobs[value.name] for value in values]

    def _get_shapes(self, blob_names: list[str]) -> tuple[Shape, ...]:
        return tuple([self.blobs[name].values.shape for name in blob_names])

    def _assign_memory(self) -> None:
        self.context.pad_rows = self.plan.allows_padding and not self.context.ops.on_host
        for group in self._sharing_groups:
            tensors = [
                self.blobs[name].gradients if is_gradient else self.blobs[name].values
                for name, is_gradient in group
            ]
            for tensor in tensors:
                tensor.buffer = tensors[0].buffer

    def _select_segments(self, nodes: list[Node], complete_pass: list[Segment]) -> list[Segment]:
        if len(nodes) == len(self.nodes):
            return complete_pass
        return split_into_segments(nodes, self.plan, allow_replay=False)

    def _initialize_loss_gradient(self, value: Value) -> None:
        gradients = self.blobs[value.name].gradients
        if _stores_loss_weight(value) and gradients.is_cleared:
            gradients.assign(np.array(value.loss_weight))

    # Shapes

    def resize_tops(self, node: Node) -> None:
        """Resize a node's tops to match the current shapes of its bottoms."""
        layer = node.layer
        bottom = self._bottom_blobs[node]
        top = self._top_blobs[node]
        if layer.is_user_defined:
            with self._error_contexts[node]:
                layer.resize_tops(bottom, top)
            return
        top_shapes = self._infer_top_shapes(node, bottom)
        if layer.manages_top_shapes:
            return
        row_count = None
        for index, blob in enumerate(bottom):
            if row_count is None and index not in layer.counted_bottoms:
                row_count = blob.values.row_count
        for index, value in enumerate(node.tops):
            is_padded = row_count is not None and index not in layer.summary_tops()
            top[index].resize(top_shapes[index], row_count if is_padded else None)
            if value.loss_weight:
                self._initialize_loss_gradient(value)

    def _infer_top_shapes(self, node: Node, bottom: list[Blob]) -> list[Shape]:
        """Return the tops' shapes, after validating any bottom or weight shape that has changed.

        Kernels trust the shapes that they are passed, and a user can reshape any blob.
        """
        shapes = [blob.values.shape for blob in (*bottom, *node.layer.blobs)]
        cached = self._shape_cache.get(node)
        if cached is not None and cached[0] == shapes:
            return cached[1]
        bottom_shapes = shapes[: len(bottom)]
        top_shapes = node.infer_top_shapes(bottom_shapes)
        with node.annotate_errors(bottom_shapes):
            params = node.layer.declare_params(bottom_shapes)
            for index, (param, actual) in enumerate(zip(params, shapes[len(bottom) :])):
                if param.shape != actual:
                    raise LayerError(
                        f"weight shape mismatch: params[{index}] has shape {actual}, but the "
                        f"bottom requires {param.shape}"
                    )
        self._shape_cache[node] = (shapes, top_shapes)
        return top_shapes

    # Forward

    def forward(self, nodes: list[Node]) -> None:
        """Run `nodes`, a contiguous range of the graph. Only a complete pass is captured."""
        self._backward_position = 0
        for node in nodes:
            if node.layer.uses_rng:
                node.layer.update_rng_key()
        for segment in self._select_segments(nodes, self._forward_segments):
            step = partial(self._forward_nodes, segment.nodes)
            if not segment.is_replayable:
                self.capture_cache.run_eagerly(step)
                continue
            input_shapes = self._get_shapes(segment.input_names)
            if self.capture_cache.run(f"forward{segment.suffix}", input_shapes, step):
                self._finish_replay(segment)

    def _finish_replay(self, segment: Segment) -> None:
        """Do the host's part of a forward pass, which a replay has skipped."""
        for value in self.loss_values:
            self._initialize_loss_gradient(value)
        for node in segment.input_consumers:
            with self._error_contexts[node]:
                node.layer.validate_bottoms(self._bottom_blobs[node])

    def _forward_nodes(self, nodes: list[Node]) -> None:
        fused_nodes: list[Node] = []
        for index, node in enumerate(nodes):
            is_fused = node in fused_nodes
            if is_fused and not node.tops[0].loss_weight:
                continue
            self.resize_tops(node)
            with self._error_contexts[node]:
                if not is_fused:
                    remaining_count = len(nodes) - 1 - index
                    fused_nodes = self.plan.fused_nodes[node][:remaining_count]
                    self._forward_layer(node, fused_nodes)
                for value in node.tops:
                    if value.loss_weight:
                        self._record_loss(node, value)

    def _forward_layer(self, node: Node, fused_nodes: list[Node]) -> None:
        layer = node.layer
        bottom = self._bottom_blobs[node]
        top = self._top_blobs[node]
        layer.fused_layers = {}
        for fused_node in fused_nodes:
            self._infer_top_shapes(fused_node, top)  # Validates the weights that the kernel reads.
            layer.fused_layers[fused_node.layer.fusion_role] = fused_node.layer
        if self._saved_copies and node.in_place and node.bottoms[0] in self._saved_copies:
            values = bottom[0].values
            saved_copy = self._saved_copies[node.bottoms[0]]
            saved_copy.resize(values.shape, values.row_count)
            self.context.ops.copy(values.read(), saved_copy.write())
        layer.validate_bottoms(bottom)
        layer.forward(bottom, top)

    def _record_loss(self, node: Node, value: Value) -> None:
        if node.layer.is_user_defined:  # Its `forward` may have resized, and so cleared, the top.
            self._initialize_loss_gradient(value)
        index = self.loss_values.index(value)
        out = self.losses.write()[index : index + 1]
        self.context.ops.reduce_sum(self.blobs[value.name].values.read(), value.loss_weight, out)

    # Backward

    @cached_property
    def _backward_segments(self) -> list[Segment]:
        return split_into_segments(self.nodes, self.plan, boundaries=self._backward_hooks)

    def backward(self, nodes: list[Node]) -> None:
        """Run `nodes`, a contiguous range of the graph, in reverse order.

        A range that lies before the previous call's range continues that pass, and adds to the
        gradients that the pass has computed.
        """
        if not nodes:
            return
        if self.nodes.index(nodes[-1]) >= self._backward_position:
            self._values_with_gradients = set()
        self._backward_position = self.nodes.index(nodes[0])
        for segment in reversed(self._select_segments(nodes, self._backward_segments)):
            step = partial(self._backward_nodes, segment.nodes, nodes)
            if segment.runs_backward and segment.is_replayable:
                shapes = self._get_shapes(segment.blob_names)
                self.capture_cache.run(f"backward{segment.suffix}", shapes, step)
            elif segment.runs_backward:
                step()
            self._values_with_gradients |= segment.values_with_gradients
            if segment.nodes and (hook := self._backward_hooks.get(segment.nodes[0])):
                hook()

    def _backward_nodes(self, nodes: list[Node], pass_nodes: list[Node]) -> None:
        nodes_in_pass = set(pass_nodes)
        written = set(self._values_with_gradients)
        for node in reversed(nodes):
            if node not in self.plan.propagate_down:
                continue
            top = [self._make_backward_blob(value) for value in node.tops]
            bottom = [self._make_backward_blob(value) for value in node.bottoms]
            self._check_forward_has_run(node, bottom, top)
            for value, blob in zip(node.tops, top):
                if not _stores_loss_weight(value):
                    _prepare_top_gradient(value, blob.gradients, written, nodes_in_pass)
            partial_gradients = self._redirect_written_gradients(node, bottom, written)
            with self._error_contexts[node]:
                node.layer.backward(top, self.plan.propagate_down[node], bottom)
                for total, addend in partial_gradients:
                    self.context.ops.add(total.read(), addend.read(), total.write())

    def _make_backward_blob(self, value: Value) -> Blob:
        """Return a temporary blob with `value`'s contents, even if they have been overwritten."""
        blob = self.blobs[value.name]
        return Blob(self._saved_copies.get(value, blob.values), blob.gradients)

    def _check_forward_has_run(self, node: Node, bottom: list[Blob], top: list[Blob]) -> None:
        if node.layer.is_user_defined:
            return
        first_axis = 1 if node.layer.manages_top_shapes else 0  # The rows depend on the data.
        expected = [shape[first_axis:] for shape in self._infer_top_shapes(node, bottom)]
        if expected != [blob.values.shape[first_axis:] for blob in top]:
            raise node.create_error(FORWARD_REQUIRED_MESSAGE)

    def _redirect_written_gradients(
        self, node: Node, bottom: list[Blob], written: set[Value]
    ) -> list[tuple[Tensor, Tensor]]:
        """Give a scratch gradient to each bottom whose gradient another consumer has written.

        Layers overwrite gradients, so only the first consumer to run may write the real one. Add
        the other bottoms to `written`, and return the (gradient, scratch) pairs to sum afterward.
        """
        pairs: list[tuple[Tensor, Tensor]] = []
        for value, blob, propagates in zip(node.bottoms, bottom, self.plan.propagate_down[node]):
            if not propagates:
                continue
            if value not in written:
                written.add(value)
                continue
            if len(pairs) == len(self._scratch_gradients):
                self._scratch_gradients.append(Tensor(self.context))
            scratch = self._scratch_gradients[len(pairs)]
            scratch.resize(blob.gradients.shape, blob.gradients.row_count)
            scratch.low_precision = blob.gradients.low_precision
            pairs.append((blob.gradients, scratch))
            blob.gradients = scratch
        return pairs


def _stores_loss_weight(value: Value) -> bool:
    """Return whether a value's diff holds its loss weight, where pycaffe scripts may edit it.

    That is possible only if backward never writes the diff.
    """
    is_diff_written = value.consumers or (value.producer and value.producer.in_place)
    return bool(value.loss_weight) and not is_diff_written


def _prepare_top_gradient(
    value: Value, gradients: Tensor, written: set[Value], nodes_in_pass: set[Node]
) -> None:
    """Clear a top's gradient if it is left from an earlier pass, and add the loss weight to it."""
    is_set_by_caller = not value.loss_weight and nodes_in_pass.isdisjoint(value.consumers)
    if value not in written and not is_set_by_caller:
        gradients.clear()
    if value.loss_weight:
        array = gradients.modify()
        array += value.loss_weight
