"""Snapshots written here, parsed with Caffe's own messages and compared with Caffe's files."""

import pytest

import caffe_lite as caffe
from caffe_lite.proto.schema import NetParameter, get_message_class

from support.paths import GOLDEN_DIRECTORY

CAFFE_DIRECTORY = GOLDEN_DIRECTORY / "solvers" / "restore_adam"


@pytest.fixture
def snapshot_directory(tmp_path, monkeypatch):
    """A directory in which Caffe's snapshot has been written again after being restored."""
    monkeypatch.chdir(CAFFE_DIRECTORY)
    solver = caffe.get_solver("solver.prototxt")
    solver.restore("snap_iter_3.solverstate")
    solver.param.snapshot_prefix = str(tmp_path / "snap")
    solver.snapshot()
    return tmp_path


def read_layers(directory):
    net = NetParameter.FromString((directory / "snap_iter_3.caffemodel").read_bytes())
    return [(layer.name, layer.type, list(layer.blobs)) for layer in net.layer]


def read_state(directory):
    content = (directory / "snap_iter_3.solverstate").read_bytes()
    return get_message_class("caffe.SolverState").FromString(content)


def test_snapshot_weights_match_caffe(snapshot_directory):
    assert read_layers(snapshot_directory) == read_layers(CAFFE_DIRECTORY)


def test_snapshot_state_matches_caffe(snapshot_directory):
    actual = read_state(snapshot_directory)
    expected = read_state(CAFFE_DIRECTORY)
    assert actual.iter == 3
    assert actual.current_step == expected.current_step
    assert actual.history == expected.history
