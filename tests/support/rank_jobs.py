"""The program that the tests run under mpiexec.

Starting the ranks costs more than any one job, so one launch runs a series of jobs. The argument
is JSON that maps each job's name to its `argv` and its `failure`, or to null for one of
`_SCENARIOS`. Each rank writes each job's result to NAME.RANK.json.
"""

import contextlib
import io
import json
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np

import caffe_lite as caffe
from caffe_lite import ranks
from caffe_lite.cli.main import main
from caffe_lite.solver import gradient_sync

from support.nets import flatten_weights, format_layer

_INNER_PRODUCT = 'inner_product_param { num_output: 6 weight_filler { type: "xavier" } }'
_SHARED_INNER_PRODUCT = 'param { name: "w" } param { name: "b" } ' + _INNER_PRODUCT
_NOISE = 'dummy_data_param { shape { dim: 5 dim: 6 } data_filler { type: "gaussian" } }'
_NET = (
    format_layer("Input", "", "offset", "input_param { shape { dim: 5 dim: 6 } }")
    + format_layer("DummyData", "", "x target", _NOISE)
    + format_layer("Eltwise", "x offset", "sum")
    + format_layer("InnerProduct", "sum", "a", _SHARED_INNER_PRODUCT)
    + format_layer("BatchNorm", "a", "normal", "batch_norm_param { moving_average_fraction: 0.8 }")
    + format_layer("InnerProduct", "normal", "b", _INNER_PRODUCT)
    + format_layer("Dropout", "b", "b", name="drop")
    + format_layer("InnerProduct", "b", "c", _SHARED_INNER_PRODUCT)
    + format_layer("EuclideanLoss", "c target", "loss")
)


def create_small_solver(iter_size, **options):
    """Return a solver with every feature that couples the passes of an iteration."""
    path = Path(f"small_{ranks.world.rank}.prototxt")
    path.write_text(
        f"net_param {{ {_NET} }} iter_size: {iter_size} base_lr: 0.1 momentum: 0.9 "
        'clip_gradients: 2 lr_policy: "plateau" gamma: 0.5 plateau_winsize: [1, 2, 2] '
        "average_loss: 2"
    )
    return caffe.get_solver(path, **options)


def summarize_solver(solver):
    return {
        "weights": flatten_weights(solver.net).tolist(),
        "loss": solver.smoothed_loss,
        "step_count": solver.schedule.plateau.step_count,
    }


def _train_small_net():
    """Train for 20 iterations, and then give rank 1 a NaN input."""
    with ranks.joined():
        solver = create_small_solver(2, seed=5 + ranks.world.rank)  # Rank 0's seed must prevail.
        solver.step(20)
        result = summarize_solver(solver)
        result["hook_count"] = len(solver.net._executor._backward_hooks)
        weights_before = solver.net.params["b"][0].data.copy()
        solver.net.blobs["offset"].data[...] = np.nan if ranks.world.rank else 0
        try:
            solver.step(3)
        except caffe.NonFiniteLossError as error:
            result["stop"] = {
                "iteration": error.iteration,
                "pass_index": error.pass_index,
                "solver_iter": solver.iter,
                "weights_unchanged": np.array_equal(weights_before, solver.net.params["b"][0].data),
            }
        return result


def _fail_between_steps():
    """Fail on rank 1 between two steps, after which rank 0 attempts a snapshot alone."""
    try:
        with ranks.joined():
            solver = create_small_solver(1)
            solver.step(1)
            if ranks.world.rank:
                raise caffe.CaffeError("no more data")
            try:
                solver.step(1)
            finally:
                solver.snapshot()
    except caffe.CaffeError as error:
        return str(error)


def _shard_different_images():
    image_ids = ["a", "c"] if ranks.world.rank else ["a", "b"]
    images = [mock.Mock(id=image_id) for image_id in image_ids]
    try:
        with ranks.joined():
            return list(ranks.world.map_sharded(lambda shard: [None] * len(shard), images))
    except caffe.CaffeError as error:
        return str(error)


_SCENARIOS = {
    "small_net": _train_small_net,
    "failure_between_steps": _fail_between_steps,
    "different_images": _shard_different_images,
}


def _inject_failure(solver, failure):
    if "signal" in failure:
        os.kill(os.getpid(), failure["signal"])
    if "truncated_file" in failure:
        os.truncate(failure["truncated_file"], 2000)
    if "out_of_memory" in failure:
        solver.optimizer.update_weights = mock.Mock(side_effect=MemoryError)


def _run_command(argv, failure=None):
    """Return a command's status and output. `failure` happens on rank 1, at its `iteration`."""
    run_iteration = caffe.Solver.run_iteration

    def run_failing_iteration(solver):
        if failure and ranks.world.rank == 1 and solver.iter == failure["iteration"]:
            _inject_failure(solver, failure)
        run_iteration(solver)

    with (
        mock.patch.object(caffe.Solver, "run_iteration", run_failing_iteration),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        return main(argv), stdout.getvalue(), stderr.getvalue()


if __name__ == "__main__":
    gradient_sync.BUCKET_BYTES = 100
    for name, command in json.loads(sys.argv[1]).items():
        result = _run_command(**command) if command else _SCENARIOS[name]()
        Path(f"{name}.{ranks.world.rank}.json").write_text(json.dumps(result))
