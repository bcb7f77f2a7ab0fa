"""The solver's loop, test nets, snapshots and handling of non-finite losses."""

import logging

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph

from support.nets import flatten_weights, format_inputs, format_layer, randomize_blobs

INNER_PRODUCT = 'inner_product_param { num_output: 4 weight_filler { type: "xavier" } }'
NET = (
    format_inputs(x=(5, 4), target=(5, 4))
    + format_layer("InnerProduct", "x", "h", INNER_PRODUCT, name="fc/1")
    + format_layer("Dropout", "h", "h", name="drop")
    + format_layer("SmoothL1Loss", "h target", "loss")
)
CONSTANT_DATA = (
    "dummy_data_param { shape { dim: 4 dim: 3 } shape { dim: 4 } data_filler { value: %d } }"
)
STAGED_NET = (
    format_layer("DummyData", "", "x label", CONSTANT_DATA % 0 + ' include { stage: "a" }')
    + format_layer("DummyData", "", "x label", CONSTANT_DATA % 1 + " include { phase: TRAIN }")
    + format_layer("InnerProduct", "x", "fc", "inner_product_param { num_output: 2 }")
    + format_layer("SoftmaxWithLoss", "fc label", "loss")
)
BASE_SETTINGS = 'net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" snapshot_prefix: "out/s"'


@pytest.fixture
def write_solver(write_file):
    def write_files(settings="", net=NET):
        write_file("net.prototxt", net)
        return write_file("solver.prototxt", f"{BASE_SETTINGS} {settings}")

    return write_files


@pytest.fixture
def make_solver(write_solver):
    def make_solver_with_input(settings="", solver_class=caffe.get_solver):
        solver = solver_class(write_solver(settings))
        solver.net.blobs["x"].data[...] = np.arange(20).reshape(5, 4) / 10
        return solver

    return make_solver_with_input


@pytest.mark.parametrize("snapshot_format", ["BINARYPROTO", "HDF5"])
@pytest.mark.parametrize(
    "solver_type", ["SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam"]
)
def test_restore_from_moved_snapshot_equals_uninterrupted_run(
    make_solver, tmp_path, solver_type, snapshot_format
):
    settings = f'type: "{solver_type}" iter_size: 2 snapshot: 3 snapshot_format: {snapshot_format}'
    if solver_type not in ("AdaGrad", "RMSProp"):
        settings += " momentum: 0.9"
    uninterrupted = make_solver(settings)
    uninterrupted.step(5)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    restored = make_solver(settings)
    restored.restore(next(moved.glob("s_iter_3.solverstate*")))
    restored.step(2)
    assert restored.iter == 5
    np.testing.assert_array_equal(flatten_weights(restored.net), flatten_weights(uninterrupted.net))


def test_restore_rejects_state_of_other_solver_type(make_solver):
    state_path = make_solver().snapshot()
    with pytest.raises(caffe.CaffeError, match=r"history \(2 blobs\) does not fit"):
        make_solver('type: "Adam"').restore(state_path)


def test_solve_logs_in_caffe_format_and_writes_final_snapshot(make_solver, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        make_solver("max_iter: 4 display: 2", caffe.SGDSolver).solve()
    assert [line.split(" = ")[0] for line in caplog.messages[3:6]] == [
        "Iteration 2, loss",
        "    Train net output #0: loss",
        "Iteration 2, lr",
    ]
    assert (tmp_path / "out" / "s_iter_4.caffemodel").exists()


def test_random_seed_determines_weights(make_solver):
    def train_with_seed(seed):
        solver = make_solver(f"random_seed: {seed}")
        solver.step(2)
        return flatten_weights(solver.net)

    np.testing.assert_array_equal(train_with_seed(4), train_with_seed(4))
    assert not np.array_equal(train_with_seed(4), train_with_seed(5))


def test_solver_loads_weights_field(make_solver):
    source = make_solver().net
    randomize_blobs(source.params["fc/1"])
    source.save("initial.caffemodel")
    solver = make_solver('weights: "initial.caffemodel"')
    np.testing.assert_array_equal(flatten_weights(solver.net), flatten_weights(source))


def test_solver_adopts_prebuilt_graph(write_solver):
    definition = SolverDefinition.read(write_solver())
    graph = Graph(definition.net, Context(caffe.TRAIN, caffe.Config()))
    assert caffe.Solver(definition, graph=graph).net.graph is graph


def test_non_finite_loss_blocks_all_later_updates(device, make_solver):
    solver = make_solver("iter_size: 2")
    solver.step(3)
    expected_weights = flatten_weights(solver.net)
    finite_input = solver.net.blobs["x"].data.copy()
    solver.net.blobs["x"].data[...] = np.nan
    # The CPU raises in this iteration. A GPU runs ahead, and raises in a later one.
    with pytest.raises(caffe.NonFiniteLossError, match=r"iteration 3 \(loss = nan\)"):
        solver.run_iteration()
        solver.net.blobs["x"].data[...] = finite_input
        solver.step(4)
    assert solver.iter == 3
    np.testing.assert_array_equal(flatten_weights(solver.net), expected_weights)


def test_snapshot_rejects_non_finite_weights(make_solver, tmp_path):
    solver = make_solver()
    solver.net.params["fc/1"][1].data[0] = np.inf
    with pytest.raises(caffe.NonFiniteLossError, match="weights of layer 'fc/1'"):
        solver.snapshot()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "net_path",
    [
        "models/t/net.prototxt",
        r".\\models\\t\\net.prototxt",
        r"models\t\net.prototxt",
        "net.prototxt",
    ],
)
def test_net_path_resolves_in_checkout_of_solver(write_file, tmp_path, monkeypatch, net_path):
    for checkout in ("remote", "local"):
        write_file(f"{checkout}/models/t/net.prototxt", f'name: "{checkout}" {NET}')
    write_file("remote/models/t/solver.prototxt", f'train_net: "{net_path}"')
    monkeypatch.chdir(tmp_path / "local")
    assert SolverDefinition.read("../remote/models/t/solver.prototxt").net.message.name == "remote"


def test_bare_net_path_prefers_working_directory(write_file):
    write_file("net.prototxt", NET)
    write_file("model/net.prototxt", NET)
    solver_path = write_file("model/solver.prototxt", 'train_net: "net.prototxt"')
    assert SolverDefinition.read(solver_path).net.location.path == "net.prototxt"


@pytest.mark.parametrize(
    ("train_state", "is_included"),
    [("", False), ('stage: "more"', True), ('stage: "more" level: 0', False)],
)
def test_train_state_selects_layers(write_solver, train_state, is_included):
    extra = format_layer("ReLU", "x", "extra", 'include { stage: "more" min_level: 2 }')
    path = write_solver(f"train_state {{ {train_state} }}", f"state {{ level: 2 }} {NET}{extra}")
    assert ("extra" in caffe.get_solver(path).net.blobs) == is_included


def test_solve_runs_test_net_at_each_test_interval(device, write_solver, caplog):
    caplog.set_level(logging.INFO)
    settings = 'max_iter: 4 test_interval: 2 test_iter: 3 test_state { stage: "a" }'
    solver = caffe.get_solver(write_solver(settings, STAGED_NET))
    solver.solve()
    assert [message for message in caplog.messages if "Testing" in message] == [
        f"Iteration {iteration}, Testing net (#0)" for iteration in (0, 2, 4)
    ]
    bias = solver.net.params["fc"][1].data
    loss = np.logaddexp(*bias) - bias[0]  # The test net's inputs and labels are 0.
    assert loss > 0.8
    assert solver.test_all()[0]["loss"] == pytest.approx(loss)
    assert f"    Test net output #0: loss = {loss:g} (* 1 = {loss:g} loss)" in caplog.messages


def test_step_rejects_wrong_number_of_test_states(write_solver):
    path = write_solver("test_interval: 2 test_iter: 1 test_iter: 1 test_state { }", STAGED_NET)
    with pytest.raises(caffe.CaffeError, match="test_state once for each of the 2 test nets"):
        caffe.get_solver(path).step(1)
