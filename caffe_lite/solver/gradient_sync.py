"""Summing gradients over ranks, so that N ranks equal one process with N times the iter_size."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from caffe_lite.backends.allreduce import open_allreduce
from caffe_lite.backends.device import FLOAT32, Array
from caffe_lite.errors import CaffeError
from caffe_lite.ranks import world
from caffe_lite.runtime.graph import Node
from caffe_lite.runtime.net import Net
from caffe_lite.runtime.tensor import Tensor
from caffe_lite.solver.loss_buffer import LossBuffer

BUCKET_BYTES = 16 << 20
"""Gradients are sent once this many bytes are ready. Each bucket costs a GPU one more capture."""


class _Bucket(NamedTuple):
    last_node: Node
    """The node whose backward completes the gradients."""
    gradients: list[Tensor]


class GradientSync:
    """The all-reduce of a net's gradients, overlapped with the backward pass.

    It also gives all ranks the seed and the initial weights of rank 0.
    """

    def __init__(self, net: Net, loss_buffer: LossBuffer) -> None:
        self._net = net
        self._loss_buffer = loss_buffer
        self._allreduce = open_allreduce(net.context.ops)
        net.context.seed = world.gather(net.context.seed)[0]
        self._buckets = _group_into_buckets(net)
        for ready_count, bucket in enumerate(self._buckets[:-1], 1):
            net.add_backward_hook(bucket.last_node, partial(self._send_in_last_pass, ready_count))
        self._running_sum_decays = _find_running_sums(net)
        self._non_finite_flag = Tensor(net.context, (1,))
        self._last_pass_index: int | None = None
        self._sent_count = 0
        self._are_weights_synced = False

    @contextmanager
    def sum_gradients(self, pass_indices: range) -> Iterator[None]:
        """Wrap this rank's passes of one iteration, and sum their gradients over all ranks.

        If the passes fail, this rank still sends what the others are waiting for, so that they
        reach the next `world` call and learn of the error.
        """
        initial_weights = [] if self._are_weights_synced else self._zero_weights_unless_main()
        world.gather(None)  # A sum would never finish if some rank had already failed.
        if not self._are_weights_synced:
            self._allreduce.start_sum(initial_weights)
            self._allreduce.wait_for_sums()
            self._are_weights_synced = True
        self._last_pass_index = pass_indices[-1]
        self._sent_count = 0
        if not world.is_main:  # The earlier iterations' share of a running sum must count once.
            for tensor in self._running_sum_decays:
                tensor.write().fill(0)
        try:
            yield
        except Exception:
            self._finish_or_abort(len(pass_indices))
            raise
        finally:
            self._last_pass_index = None
        self._finish_or_abort(len(pass_indices))
        world.gather(None)  # No rank may update its weights if any rank has failed.

    def _zero_weights_unless_main(self) -> list[Array]:
        """Return arrays that sum to rank 0's weights. A user's layer may have drawn its own."""
        arrays = [parameter.blob.values.modify() for parameter in self._net.parameters]
        if not world.is_main:
            for array in arrays:
                array.fill(0)
        return arrays

    def _send_in_last_pass(self, ready_count: int) -> None:
        if self._net.context.pass_index == self._last_pass_index:
            self._send_buckets(ready_count)

    def _send_buckets(self, ready_count: int) -> None:
        for bucket in self._buckets[self._sent_count : ready_count]:
            self._allreduce.start_sum([tensor.modify() for tensor in bucket.gradients])
            self._sent_count += 1

    def _finish_or_abort(self, pass_count: int) -> None:
        try:
            self._finish_sums(pass_count)
        except (CaffeError, MemoryError) as error:  # The other ranks' devices would wait forever.
            world.abort(f"error: the gradients cannot be summed: {error}")

    def _finish_sums(self, pass_count: int) -> None:
        self._send_buckets(len(self._buckets))
        # Decay the running sums as if the higher ranks' passes had followed this rank's.
        later_pass_count = pass_count * (world.size - 1 - world.rank)
        running_sums = [tensor.modify() for tensor in self._running_sum_decays]
        for array, decay in zip(running_sums, self._running_sum_decays.values()):
            array *= decay**later_pass_count
        self._loss_buffer.compute_local_flag(self._non_finite_flag.write())
        self._allreduce.start_sum([*running_sums, self._non_finite_flag.modify()])
        self._allreduce.wait_for_sums()
        self._loss_buffer.set_global_flag(self._non_finite_flag.read())


def _find_running_sums(net: Net) -> dict[Tensor, float]:
    """Return the weights that are running sums, such as BatchNorm's, with their decay per pass."""
    decays: dict[Tensor, float] = {}
    for node in net.graph.nodes:
        if node.layer.running_decay is not None:
            for blob in node.layer.blobs:
                decays[blob.values] = decays.get(blob.values, 1) * node.layer.running_decay
    return decays


def _group_into_buckets(net: Net) -> list[_Bucket]:
    """Return the weights' gradients in the order in which backward completes them."""
    nodes = [node for node in net.graph.nodes if node in net.plan.propagate_down]
    nodes.sort(key=lambda node: bool(node.bottoms))  # Layers without bottoms run first.
    last_writers: dict[Tensor, Node] = {}
    for node in nodes:
        for index, blob in enumerate(node.layer.blobs):
            if node.layer.is_user_defined or node.layer.needs_param_gradient(index):
                last_writers.setdefault(blob.gradients, node)

    buckets: list[_Bucket] = []
    for node in reversed(nodes):
        gradients = [tensor for tensor, writer in last_writers.items() if writer is node]
        if not gradients:
            continue
        if buckets and _count_bytes(buckets[-1].gradients) < BUCKET_BYTES:
            gradients = buckets.pop().gradients + gradients
        buckets.append(_Bucket(node, gradients))
    return buckets


def _count_bytes(tensors: list[Tensor]) -> int:
    return FLOAT32.itemsize * sum(math.prod(tensor.shape) for tensor in tensors)
