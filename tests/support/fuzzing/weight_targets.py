"""Fuzz targets for caffemodels and solver states, in protobuf and in HDF5."""

import functools
import zlib
from unittest import mock

import numpy as np

import caffe_lite as caffe
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.training.run_record import describe_differences
from caffe_lite.proto import wire
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import StoredNet, StoredSolverState
from caffe_lite.proto.solver_states import read_solver_state
from caffe_lite.proto.weights import read_weights

from support.fuzzing.base import GOLDEN_DIRECTORY, STORED_DIRECTORY, FuzzTarget, read_corpus
from support.fuzzing.mutations import mutate_bytes, mutate_json
from support.labeled import create_file


def create_caffemodel_target(directory):
    """Read caffemodels, and resolve a test net's settings from them."""
    corpus = read_corpus(GOLDEN_DIRECTORY, "formats/*/*.caffemodel")
    corpus += read_corpus(STORED_DIRECTORY, "v1/*.caffemodel")
    consume = functools.partial(_read_with_either_parser, _check_weights)
    return FuzzTarget(directory / "a.caffemodel", corpus, mutate_bytes, consume)


def create_solver_state_target(directory):
    """Read solver states."""
    corpus = read_corpus(STORED_DIRECTORY, "v1/*.solverstate")
    consume = functools.partial(_read_with_either_parser, read_solver_state)
    return FuzzTarget(directory / "a.solverstate", corpus, mutate_bytes, consume)


def create_record_target(directory):
    """Read the JSON records that caffe_lite adds to a caffemodel and to a solver state."""
    state_path = STORED_DIRECTORY / "v2/snap_iter_2.solverstate"
    weights_path = STORED_DIRECTORY / "v2/snap_iter_2.caffemodel"

    def read_embedded_record(path):
        # The record is appended to a valid file, since protobuf keeps a field's last occurrence.
        record = path.read_bytes().decode(errors="replace")
        if "checksum" in record:
            field = StoredSolverState(run=record).SerializeToString()
            checkpoint = Checkpoint.read(create_file(path, state_path.read_bytes() + field))
            checkpoint.get_settings()
            describe_differences(checkpoint.run.settings | checkpoint.run.solver, {})
        else:
            field = StoredNet(info=record).SerializeToString()
            _check_weights(create_file(path, weights_path.read_bytes() + field))

    records = read_solver_state(state_path).run, read_weights(weights_path).info.to_json()
    corpus = [record.encode() for record in records]
    return FuzzTarget(directory / "a.bin", corpus, mutate_json, read_embedded_record)


def create_hdf5_target(directory):
    """Read weights and solver states in HDF5."""

    def read_hdf5(path):
        if b"history" in path.read_bytes():
            read_solver_state(path)
        else:
            _check_weights(path)

    corpus = read_corpus(STORED_DIRECTORY, "v1/*.h5")
    corpus += read_corpus(GOLDEN_DIRECTORY, "formats/hdf5/*.h5")
    return FuzzTarget(directory / "a.h5", corpus, mutate_bytes, read_hdf5)


@functools.cache
def _read_test_net():
    return NetDefinition.read(STORED_DIRECTORY / "v2/test.prototxt")


def _check_weights(path):
    weights = read_weights(path)
    configure(_read_test_net(), caffe.TEST, weights)
    info = weights.info
    assert all(isinstance(name, str) for name in info.classes), "a class name is not a string"
    assert all(blob.dtype == np.float32 for layer in weights.layers for blob in layer.blobs)
    np.array(info.box_means + info.box_stds + info.rpn_means + info.rpn_stds, float)


def _read_with_either_parser(read, path):
    """Send half of the inputs through the scanner that is otherwise used only for large files."""
    use_scanner = zlib.crc32(path.read_bytes()) % 2 == 0
    with mock.patch.object(
        wire, "_MIN_SCANNED_BYTES", 1 if use_scanner else wire._MIN_SCANNED_BYTES
    ):
        read(path)
