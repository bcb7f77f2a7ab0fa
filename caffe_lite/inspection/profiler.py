"""The time that a net's passes and each of its layers take."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from caffe_lite.backends.ops import Ops
from caffe_lite.runtime.graph import Node
from caffe_lite.runtime.net import Net

_WARM_UP_PASSES = 4
"""Enough to compile the kernels, choose the libraries' plans and capture the CUDA graphs."""


@dataclass(frozen=True)
class PassTimes:
    """The median times of a forward or a backward pass, in seconds."""

    by_node: dict[Node, float]
    """A node that does not run, or that is fused into an earlier one, is absent."""
    wall_time: float | None
    """From the call until the device has finished; None if no node runs in a backward pass."""


@dataclass(frozen=True)
class NetProfile:
    """The times of both passes."""

    forward: PassTimes
    backward: PassTimes


def profile_net(net: Net, iterations: int) -> NetProfile:
    """Time `iterations` complete passes, and then as many that run one layer at a time."""
    forward_steps = _list_forward_steps(net)
    backward_steps = {node: partial(net.run_backward, [node]) for node in net.plan.propagate_down}
    forward_times = []
    backward_times = []
    step_times = []
    with net.use_device() as ops:
        for _ in range(_WARM_UP_PASSES + iterations):
            net.clear_param_diffs()
            forward_times.append(_measure_wall_time(ops, net.run_forward))
            backward_times.append(_measure_wall_time(ops, net.run_backward))
        for _ in range(iterations):
            net.clear_param_diffs()
            step_times.append(ops.time_steps([*forward_steps.values(), *backward_steps.values()]))
    medians = np.median(step_times, axis=0).tolist()
    forward = PassTimes(
        dict(zip(forward_steps, medians)), statistics.median(forward_times[_WARM_UP_PASSES:])
    )
    backward = PassTimes(
        dict(zip(backward_steps, medians[len(forward_steps) :])),
        statistics.median(backward_times[_WARM_UP_PASSES:]) if backward_steps else None,
    )
    return NetProfile(forward, backward)


def _list_forward_steps(net: Net) -> dict[Node, Callable[[], None]]:
    """Return, for each node with bottoms, a call that runs it and the nodes fused into it."""
    fused_nodes: set[Node] = set()
    steps: dict[Node, Callable[[], None]] = {}
    for node in net.graph.nodes:
        if node.bottoms and node not in fused_nodes:
            fused_nodes.update(net.plan.fused_nodes[node])
            steps[node] = partial(net.run_forward, [node, *net.plan.fused_nodes[node]])
    return steps


def _measure_wall_time(ops: Ops, run_pass: Callable[[], None]) -> float:
    start_time = time.perf_counter()
    run_pass()
    ops.synchronize()
    return time.perf_counter() - start_time
