"""pycaffe's solvers."""

import logging
import math
import zlib
from collections import deque
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from caffe_lite.backends.ops import Ops
from caffe_lite.backends.ops.optimizer import OptimizerType
from caffe_lite.config import Config
from caffe_lite.errors import NonFiniteLossError
from caffe_lite.fileio.backups import find_sibling_file
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.schema import TEST, TRAIN, get_enum_name
from caffe_lite.proto.solver_states import PlateauState, SolverState, read_solver_state
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import is_pretrained
from caffe_lite.ranks import world
from caffe_lite.runtime.extensions import extensions
from caffe_lite.runtime.graph import Graph
from caffe_lite.runtime.net import Arrays, Net
from caffe_lite.solver.gradient_sync import GradientSync
from caffe_lite.solver.loss_buffer import LossBuffer
from caffe_lite.solver.lr_schedule import LearningRateSchedule
from caffe_lite.solver.optimizer import Optimizer
from caffe_lite.solver.settings import check_solver_settings, get_optimizer_type
from caffe_lite.solver.snapshot_files import write_snapshot_pair

log = logging.getLogger("caffe_lite")

_MAX_LOGGED_OUTPUT_SIZE = 100
"""A test net's output with more elements is data, not a score, and is not logged."""


class Solver:
    """The training loop for the net that a solver file names.

    `cfg`, `device`, `seed` and `keep` are passed to the `Net`.

    Args:
        solver_file: The solver prototxt. Its `weights` are loaded only if this is a path.
        graph: The training net's graph, if the caller has already built it.

    Attributes:
        param: The SolverParameter message.
        iter: The number of completed iterations.
        loss_callback: If set, is called with each pass's weighted losses once they are checked,
            in the order of `net.loss_names`.
    """

    forced_optimizer_type: ClassVar[OptimizerType | None] = None

    def __init__(
        self,
        solver_file: PathLike | SolverDefinition,
        *,
        graph: Graph | None = None,
        cfg: Config | None = None,
        device: Ops | None = None,
        seed: int | None = None,
        keep: Collection[str] | None = None,
    ) -> None:
        definition = solver_file
        if not isinstance(definition, SolverDefinition):
            definition = SolverDefinition.read(definition)
        self.definition = definition
        self.param = param = definition.message
        optimizer_type = self._choose_optimizer_type()
        check_solver_settings(definition, optimizer_type)
        self.schedule = LearningRateSchedule(definition)

        if seed is None and param.random_seed >= 0:
            seed = param.random_seed
        self.net = Net(
            graph or definition.net,
            TRAIN,
            state=param.train_state,
            cfg=cfg,
            device=device,
            seed=seed,
            keep=keep,
        )
        for extension in extensions:
            extension.check_training_graph(self.net.graph, self.net.plan.shapes)
        self._filler_checksums: list[int] | None = None
        if not isinstance(solver_file, SolverDefinition):
            self._load_initial_weights()

        self.iter = 0
        self.loss_callback: Callable[[list[float]], None] | None = None
        self._device = device
        self._recent_losses = deque[float](maxlen=param.average_loss * self.passes_per_iteration)
        self._loss_buffer = LossBuffer(self.net)
        self.optimizer = Optimizer(self.net, param, optimizer_type, self._loss_buffer.tensor)
        self._gradient_sync = GradientSync(self.net, self._loss_buffer) if world.size > 1 else None
        self._last_state_path: str | None = None

    def _choose_optimizer_type(self) -> OptimizerType:
        file_type = get_optimizer_type(self.definition)
        if self.forced_optimizer_type is None:
            return file_type
        if file_type not in (self.forced_optimizer_type, OptimizerType.SGD):
            log.warning(
                "%s: %s ignores the file's solver type, as in pycaffe; get_solver follows it",
                self.definition.location.find_field("type"),
                type(self).__name__,
            )
        return self.forced_optimizer_type

    def _load_initial_weights(self) -> None:
        source = self.definition.weights
        if source and is_pretrained(source):
            # Only `caffe-lite train` can convert these, so the caller must load other weights.
            self._filler_checksums = self._compute_weight_checksums()
        elif source:
            self.net.copy_from(source)

    def _check_initial_weights_loaded(self) -> None:
        if self._filler_checksums and self._filler_checksums == self._compute_weight_checksums():
            raise self.definition.make_error(
                "weights",
                f"{self.definition.weights} is not loaded: only `caffe-lite train` converts it. "
                "Run that with --iters 0, and pass its snapshot to solver.net.copy_from",
            )
        self._filler_checksums = None

    def _compute_weight_checksums(self) -> list[int]:
        return [
            zlib.crc32(parameter.blob.values.read_host().data)
            for parameter in self.net.parameters
            if parameter.lr_mult
        ]

    # Training

    @property
    def passes_per_iteration(self) -> int:
        """The number of forward and backward passes in one iteration, over all ranks."""
        return int(self.param.iter_size * world.size)

    @property
    def smoothed_loss(self) -> float:
        """The mean loss of the last `average_loss` checked iterations, or NaN before the first."""
        return float(np.mean(self._recent_losses)) if self._recent_losses else math.nan

    def is_local_pass(self, pass_index: int) -> bool:
        """Return whether this rank runs that pass."""
        return bool(pass_index // self.param.iter_size % world.size == world.rank)

    def step(self, iterations: int) -> None:
        """Run that many iterations, with the tests and snapshots that the solver file asks for."""
        for _ in range(iterations):
            self.test_if_due()
            self.run_iteration()
            if self._is_due(self.param.snapshot):
                self.snapshot()
        self.check_losses()

    def solve(self, resume_file: PathLike | None = None) -> None:
        """Train until `max_iter`, optionally from the solver state `resume_file`."""
        if resume_file:
            self.restore(resume_file)
        self.step(self.param.max_iter - self.iter)
        if self.param.snapshot_after_train and not self._is_due(self.param.snapshot):
            self.snapshot()
        self.test_if_due()

    def run_iteration(self) -> None:
        """Run `iter_size` passes and one update. A GPU is waited for only if losses are needed."""
        self._check_initial_weights_loaded()
        plateau = self.schedule.plateau
        with self.net.use_device() as ops:
            self._accumulate_gradients()
            if ops.on_host or (plateau and plateau.may_step(self.iter)):
                self.check_losses()
            if self._is_due(self.param.display):
                self._log_progress()
            learning_rate = self.schedule.get_learning_rate(self.iter)
            self.optimizer.update_weights(self.iter, learning_rate, self.passes_per_iteration)
        for node in self.net.graph.nodes:
            node.layer.record_training_info(self.net.info)
        self.iter += 1

    def check_losses(self) -> None:
        """Wait for the device, and process the losses of all unchecked passes.

        Raises:
            NonFiniteLossError: A loss is not finite. `iter` and the weights are as before it.
        """
        pass_losses, weights_overflowed = self._loss_buffer.flush_losses()
        for pass_index, losses in pass_losses:
            iteration, offset = divmod(pass_index, self.passes_per_iteration)
            total_loss = sum(losses)
            if not math.isfinite(total_loss):
                self.iter = iteration
                terms = [f"{name} = {loss:g}" for name, loss in zip(self.net.loss_names, losses)]
                message = f"the loss is not finite at iteration {iteration} ({', '.join(terms)})"
                raise NonFiniteLossError(message, iteration, pass_index)
            self._recent_losses.append(total_loss)
            if self.schedule.plateau and offset == self.passes_per_iteration - 1:
                self.schedule.plateau.record_loss(iteration, self.smoothed_loss)
            if self.loss_callback:
                self.loss_callback(losses)
        if weights_overflowed:
            self.check_weights()

    def check_weights(self) -> None:
        """Check the losses and the weights. An update can overflow even after a finite loss."""
        self.check_losses()
        if name := self.net.find_non_finite_layer():
            iteration = max(self.iter - 1, 0)
            last_pass_index = world.gather(self.net.context.pass_index)[-1]
            message = f"the weights of layer '{name}' are not finite after iteration {iteration}"
            raise NonFiniteLossError(message, iteration, last_pass_index)

    def _is_due(self, interval: int) -> bool:
        return bool(interval) and self.iter % interval == 0

    def _accumulate_gradients(self) -> None:
        net = self.net
        iter_size = self.param.iter_size
        first_pass_index = self.iter * self.passes_per_iteration + world.rank * iter_size
        pass_indices = range(first_pass_index, first_pass_index + iter_size)
        if not self._loss_buffer.has_capacity_for(iter_size):
            self.check_losses()
            self._loss_buffer.reserve_capacity(iter_size)
        net.clear_param_diffs()
        sync = self._gradient_sync
        with sync.sum_gradients(pass_indices) if sync else nullcontext():
            for offset, pass_index in enumerate(pass_indices):
                net.context.pass_index = pass_index - 1  # `run_forward` increments it.
                net.run_forward()
                self._loss_buffer.record_losses(offset)
                net.run_backward()
        self._loss_buffer.commit_iteration(pass_indices)

    def _log_progress(self) -> None:
        self.check_losses()
        log.info("Iteration %d, loss = %g", self.iter, self.smoothed_loss)
        blobs = {name: self.net.blobs[name] for name in self.net.outputs}
        scalars = {name: blob.values.read_host() for name, blob in blobs.items() if blob.count == 1}
        _log_outputs("Train", self.net, scalars)
        log.info("Iteration %d, lr = %g", self.iter, self.schedule.get_learning_rate(self.iter))

    # Testing

    @cached_property
    def test_nets(self) -> list[Net]:
        """The solver file's test nets, which share the weights of `net`."""
        context = self.net.context
        nets = [
            Net(source, TEST, state=state, cfg=context.cfg, device=self._device, seed=context.seed)
            for source, state in self.definition.read_test_nets()
        ]
        for net in nets:
            net.share_with(self.net)
        return nets

    def test_all(self) -> list[Arrays]:
        """Run each test net for its `test_iter` passes, and log and return its mean outputs."""
        self.check_losses()
        results = []
        for index, (net, pass_count) in enumerate(zip(self.test_nets, self.param.test_iter)):
            log.info("Iteration %d, Testing net (#%d)", self.iter, index)
            results.append(self._run_test(net, pass_count))
        return results

    def test_if_due(self) -> None:
        """Run the test nets if `test_interval` and `test_initialization` call for it."""
        is_enabled = self.test_nets and (self.iter > 0 or self.param.test_initialization)
        if is_enabled and self._is_due(self.param.test_interval):
            self.test_all()

    def _run_test(self, net: Net, pass_count: int) -> Arrays:
        mean_loss = 0.0
        means: dict[str, Any] = {}
        for _ in range(pass_count):
            for name, output in net.forward().items():
                means[name] = means.get(name, 0) + output.astype(float) / pass_count
            mean_loss += float(net.losses.read_host().sum()) / pass_count
        if self.param.test_compute_loss:
            log.info("Test loss: %g", mean_loss)
        scores = {
            name: mean for name, mean in means.items() if mean.size <= _MAX_LOGGED_OUTPUT_SIZE
        }
        _log_outputs("Test", net, scores)
        return means

    # Snapshots

    def snapshot(self) -> str:
        """Write the weights and the solver state, and return the path of the state."""
        self.check_weights()
        is_hdf5 = get_enum_name(self.param, "snapshot_format") == "HDF5"
        stem = f"{self.definition.snapshot_prefix}_iter_{self.iter}"
        suffix = ".h5" if is_hdf5 else ""
        weights_path = f"{stem}.caffemodel{suffix}"
        state_path = f"{stem}.solverstate{suffix}"
        world.run_on_main_rank(
            lambda: write_snapshot_pair(
                weights_path,
                self.net.get_weights(self.param.snapshot_diff),
                state_path,
                self.get_state(weights_path),
                hdf5=is_hdf5,
                overwrite=state_path == self._last_state_path,
            )
        )
        self._last_state_path = state_path
        log.info("Wrote snapshot to: %s", weights_path)
        return state_path

    def get_state(self, weights_path: str) -> SolverState:
        """Return the solver state that belongs with the weights at `weights_path`."""
        state = SolverState(
            iter=self.iter,
            learned_net=weights_path,
            history=[tensor.read_host() for tensor in self.optimizer.history],
            current_step=self.schedule.count_steps(max(self.iter - 1, 0)),
            seed=self.net.context.seed % 2**64,
        )
        if plateau := self.schedule.plateau:
            state.plateau = replace(plateau.state, recent_losses=list(self._recent_losses))
        return state

    def restore(self, state_file: PathLike, state: SolverState | None = None) -> None:
        """Resume from a snapshot. `state` is the content of `state_file`, if already read."""
        state = state or read_solver_state(state_file)
        self.optimizer.check_history(state.history, state_file)
        if state.learned_net:
            # The pair may have been moved, backed up, or written from another working directory.
            sibling = find_sibling_file(Path(state_file), Path(state.learned_net).name)
            self.net.copy_from(sibling if sibling.exists() else state.learned_net)
        if state.training_weights:
            self.net.copy_from(state.training_weights)
        for tensor, array in zip(self.optimizer.history, state.history):
            tensor.assign(array.reshape(tensor.shape))
        self.iter = state.iter
        self._recent_losses.clear()
        if plateau := self.schedule.plateau:
            plateau.step_count = state.current_step
            plateau.state = replace(state.plateau or PlateauState(iter_last_event=state.iter))
            self._recent_losses.extend(plateau.state.recent_losses)
        if state.seed is not None:
            self.net.context.seed = state.seed


def _log_outputs(phase_name: str, net: Net, outputs: Arrays) -> None:
    """Log each element of `outputs` in Caffe's format, which scripts parse."""
    elements = [(name, value) for name, array in outputs.items() for value in np.ravel(array)]
    for index, (name, value) in enumerate(elements):
        weight = net.blob_loss_weights[name]
        loss_term = f" (* {weight:g} = {weight * value:g} loss)" if weight else ""
        log.info("    %s net output #%d: %s = %g%s", phase_name, index, name, value, loss_term)


class SGDSolver(Solver):
    """A solver that uses SGD with momentum, whichever `type` the file names."""

    forced_optimizer_type = OptimizerType.SGD


class NesterovSolver(Solver):
    """A solver that uses Nesterov momentum, whichever `type` the file names."""

    forced_optimizer_type = OptimizerType.Nesterov


class AdaGradSolver(Solver):
    """A solver that uses AdaGrad, whichever `type` the file names."""

    forced_optimizer_type = OptimizerType.AdaGrad


class RMSPropSolver(Solver):
    """A solver that uses RMSProp, whichever `type` the file names."""

    forced_optimizer_type = OptimizerType.RMSProp


class AdaDeltaSolver(Solver):
    """A solver that uses AdaDelta, whichever `type` the file names."""

    forced_optimizer_type = OptimizerType.AdaDelta


class AdamSolver(Solver):
    """A solver that uses Adam, whichever `type` the file names."""

    forced_optimizer_type = OptimizerType.Adam


get_solver = Solver
