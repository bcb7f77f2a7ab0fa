"""The policies that Caffe lacks. The golden cases cover Caffe's."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.solver.lr_schedule import LearningRateSchedule

from support.nets import assert_close, format_layer

NOISE = 'dummy_data_param { shape { dim: 2 dim: 3 } data_filler { type: "gaussian" } }'
NET = format_layer("DummyData", "", "x", NOISE) + format_layer(
    "InnerProduct", "x", "fc", "inner_product_param { num_output: 2 } loss_weight: 1"
)
PLATEAU_WINDOWS = [6, 4, 3]


@pytest.fixture
def write_solver(write_file):
    return lambda settings: write_file("solver", f"net_param {{ {NET} }} base_lr: 0.1 {settings}")


def compute_rates(solver_path, iterations):
    schedule = LearningRateSchedule(SolverDefinition.read(solver_path))
    return [schedule.get_learning_rate(iteration) for iteration in iterations]


def compute_plateau_rates(losses):
    """Return the rate after each iteration, for gamma 0.5 and an average_loss of 3."""
    min_loss = np.inf
    last_event = 0
    step_count = 0
    rates = []
    for iteration in range(len(losses)):
        smoothed_loss = np.mean(losses[max(iteration - 2, 0) : iteration + 1])
        if smoothed_loss < min_loss:
            min_loss = smoothed_loss
            last_event = iteration
        if step_count < 3 and iteration >= last_event + PLATEAU_WINDOWS[step_count]:
            step_count += 1
            last_event = iteration
        rates.append(0.1 * 0.5**step_count)
    return rates


def assert_rates_while_stepping(solver, expected_rates):
    for expected in expected_rates:
        solver.step(1)
        assert solver.schedule.get_learning_rate(solver.iter) == pytest.approx(expected)


def test_learning_rate_rises_linearly_during_warmup(write_solver):
    rates = compute_rates(write_solver('lr_policy: "fixed" warmup_iter: 4'), [0, 2, 3, 9])
    assert rates == pytest.approx([0.025, 0.075, 0.1, 0.1])


def test_cosine_policy_decays_from_end_of_warmup_to_max_iter(write_solver):
    path = write_solver('lr_policy: "cosine" warmup_iter: 4 max_iter: 16')
    rates = compute_rates(path, [0, 4, 8, 10, 16, 30])
    assert rates == pytest.approx([0.025, 0.1, 0.075, 0.05, 0, 0])


def test_learning_rate_overflow_raises_caffe_error(write_solver):
    with pytest.raises(caffe.CaffeError, match="at iteration 2000 the learning rate is infinite"):
        compute_rates(write_solver('lr_policy: "exp" gamma: 2'), [2000])


@pytest.mark.parametrize("snapshot_format", ["BINARYPROTO", "HDF5"])
def test_plateau_policy_steps_down_and_resumes_exactly(device, write_solver, snapshot_format):
    path = write_solver(
        f'lr_policy: "plateau" gamma: 0.5 plateau_winsize: {PLATEAU_WINDOWS} average_loss: 3 '
        f"weight_decay: 9 random_seed: 1 snapshot_format: {snapshot_format}"
    )
    uninterrupted, interrupted, resumed = (caffe.get_solver(path) for _ in range(3))
    losses = []
    uninterrupted.loss_callback = losses.extend
    uninterrupted.step(40)
    expected_rates = compute_plateau_rates(losses)
    assert expected_rates[-1] == 0.1 * 0.5**3

    assert_rates_while_stepping(interrupted, expected_rates[:12])
    resumed.restore(interrupted.snapshot())
    assert_rates_while_stepping(resumed, expected_rates[12:])
    assert_close(resumed.net.params["fc"][0].data, uninterrupted.net.params["fc"][0].data, 0)
