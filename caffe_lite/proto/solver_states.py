"""The reader and writer of .solverstate files, in protobuf or HDF5 format."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.reading import read_bytes
from caffe_lite.proto import wire
from caffe_lite.proto.blobs import parse_blob, serialize_blob
from caffe_lite.proto.hdf5 import (
    HDF5_SIGNATURE,
    create_hdf5,
    key_by_index,
    open_hdf5,
    read_indexed_arrays,
)
from caffe_lite.proto.schema import StoredSolverState
from caffe_lite.proto.weights import Weights, parse_weights, serialize_weights


@dataclass
class PlateauState:
    """The state of the "plateau" learning rate policy. The field names are the stored names."""

    minimum_loss: float = 1e38
    iter_last_event: int = 0
    """The iteration of the latest new minimum or learning rate step."""
    recent_losses: list[float] = field(default_factory=list)
    """The losses whose mean is the smoothed loss."""


@dataclass
class SolverState:
    """The contents of a .solverstate file."""

    iter: int
    learned_net: str
    """The path of the caffemodel that belongs to this state."""
    history: list[np.ndarray]
    """The optimizer's float32 buffers, such as the momentum, in Caffe's order."""
    current_step: int
    """The number of learning rate steps taken."""
    seed: int | None
    training_weights: Weights | None = None
    """The layers that `learned_net` stores in another form, as the solver holds them."""
    run: str = ""
    """The detection trainer's JSON record. Like `training_weights`, it is not stored in HDF5."""
    plateau: PlateauState | None = None


def read_solver_state(path: PathLike) -> SolverState:
    """Read a solver state in protobuf or HDF5 format, as its content indicates.

    Raises:
        CaffeError: The file is unreadable, damaged or not a solver state.
    """
    content = read_bytes(path)
    if content.startswith(HDF5_SIGNATURE):
        with open_hdf5(path, content) as file:
            return _read_hdf5_state(file)
    with wire.report_decode_errors(content, path, "solverstate"):
        return _parse_state(memoryview(content), path)


def write_solver_state(path: PathLike, state: SolverState, hdf5: bool = False) -> None:
    """Write a solver state atomically, in protobuf format unless `hdf5` is True."""
    if hdf5:
        with create_hdf5(path) as file:
            _write_hdf5_state(file, state)
    else:
        wire.write_chunks(path, _serialize_state(state))


def _parse_state(content: memoryview, path: PathLike) -> SolverState:
    stored, (raw_history, raw_nets) = wire.parse_message(
        StoredSolverState, content, "history", "in_training"
    )
    if not stored.HasField("iter"):
        raise CaffeError(f"{path}: truncated, or not a solverstate: the field 'iter' is missing")
    if not isinstance(stored.learned_net, str):  # The library returns bytes for invalid UTF-8.
        raise DecodeError
    plateau = None
    if stored.HasField("minimum_loss"):
        recent_losses = list(stored.recent_losses)
        plateau = PlateauState(stored.minimum_loss, stored.iter_last_event, recent_losses)
    return SolverState(
        iter=stored.iter,
        learned_net=stored.learned_net,
        history=[parse_blob(raw_blob, str(path)) for raw_blob in raw_history],
        current_step=stored.current_step,
        seed=stored.seed if stored.HasField("seed") else None,
        training_weights=parse_weights(raw_nets, path) if raw_nets else None,
        run=stored.run,
        plateau=plateau,
    )


def _serialize_state(state: SolverState) -> Iterator[wire.Chunk]:
    for array in state.history:
        yield from wire.serialize_field(StoredSolverState, "history", serialize_blob(array))
    if state.training_weights:
        net_chunks = list(serialize_weights(state.training_weights))
        yield from wire.serialize_field(StoredSolverState, "in_training", net_chunks)
    # The scalars come last, so that a file truncated between two arrays is seen to be incomplete.
    yield StoredSolverState(
        iter=state.iter,
        learned_net=state.learned_net,
        current_step=state.current_step,
        seed=state.seed,
        run=state.run or None,
        **(asdict(state.plateau) if state.plateau else {}),
    ).SerializeToString()


def _read_hdf5_state(file: Any) -> SolverState:
    plateau = None
    if "minimum_loss" in file:
        plateau = PlateauState(
            minimum_loss=_read_scalar(file["minimum_loss"]),
            iter_last_event=_read_scalar(file["iter_last_event"]),
            recent_losses=np.ravel(file.get("recent_losses", [])).tolist(),
        )
    return SolverState(
        iter=int(_read_scalar(file["iter"])),
        learned_net=file["learned_net"][()].decode(),
        history=read_indexed_arrays(file["history"]),
        current_step=int(_read_scalar(file["current_step"])),
        seed=int(file.attrs["seed"]) if "seed" in file.attrs else None,
        plateau=plateau,
    )


def _read_scalar(dataset: Any) -> Any:
    return np.ravel(dataset)[0].item()


def _write_hdf5_state(file: Any, state: SolverState) -> None:
    file["iter"] = np.array([state.iter], np.int32)
    file["current_step"] = np.array([state.current_step], np.int32)
    file["learned_net"] = np.bytes_(state.learned_net.encode() + b"\0")
    file.create_group("history").update(key_by_index(state.history))
    file.attrs["seed"] = np.uint64(state.seed or 0)
    if state.plateau:
        for name, value in asdict(state.plateau).items():
            file[name] = np.atleast_1d(value)
