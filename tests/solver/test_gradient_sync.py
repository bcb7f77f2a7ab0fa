"""Summing gradients through a fake NCCL, whose second rank is a twin with the same input."""

import sys
from unittest import mock

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite import ranks
from caffe_lite.backends.allreduce import open_allreduce
from caffe_lite.backends.cuda import libraries
from caffe_lite.solver import gradient_sync

from support import fake_driver, fake_nccl
from support.nets import (
    assert_close,
    flatten_weights,
    format_inputs,
    format_layer,
    list_captured_passes,
)

INNER_PRODUCT = 'inner_product_param { num_output: 8 weight_filler { type: "xavier" } }'
NET = (
    format_inputs(a=(8, 8), target=(8, 8))
    + format_layer("InnerProduct", "a", "b", INNER_PRODUCT)
    + format_layer("InnerProduct", "b", "c", INNER_PRODUCT)
    + format_layer("InnerProduct", "c", "d", INNER_PRODUCT)
    + format_layer("EuclideanLoss", "d target", "loss")
)
WEIGHT_BLOB_COUNT = 6


class TwinRank:
    """The second rank's share of each sum."""

    def __init__(self):
        self.sum_factor = 2
        self._sum_count = 0

    def add_to_sum(self, array):
        self._sum_count += 1
        if self._sum_count > WEIGHT_BLOB_COUNT:  # It adds zeros to the initial weights.
            array *= self.sum_factor


@pytest.fixture
def train_solver(open_emulated_gpu, tmp_path):
    path = tmp_path / "solver.prototxt"
    path.write_text(f'net_param {{ {NET} }} base_lr: 0.01 lr_policy: "fixed"')

    def train_four_iterations():
        solver = caffe.get_solver(path, device=open_emulated_gpu("fp32"), seed=1)
        solver.net.blobs["a"].data[...] = np.arange(64).reshape(8, 8) / 32
        solver.step(4)
        return solver

    return train_four_iterations


def add_twin_rank(monkeypatch):
    twin = TwinRank()
    monkeypatch.setattr(gradient_sync, "BUCKET_BYTES", 100)
    monkeypatch.setattr(gradient_sync, "open_allreduce", open_allreduce.__wrapped__)
    monkeypatch.setattr(libraries, "load_nccl", lambda: fake_nccl.load(twin.add_to_sum))
    monkeypatch.setattr(ranks.world, "size", 2)
    monkeypatch.setattr(ranks.world, "gather", lambda value: [value, value])
    return twin


def test_sum_over_twin_ranks_equals_single_rank(train_solver, monkeypatch):
    expected = flatten_weights(train_solver().net)
    add_twin_rank(monkeypatch)
    assert_close(flatten_weights(train_solver().net), expected)


def test_each_bucket_is_replayed_without_waiting_for_device(train_solver, monkeypatch):
    add_twin_rank(monkeypatch)
    solver = train_solver()
    assert sum(name.startswith("backward") for name in list_captured_passes(solver.net)) == 3
    solver.step(3)
    with fake_driver.count_calls() as calls:
        solver.run_iteration()
    assert not {"read", "wait", "allocate", "capture"} & set(calls)


def test_nan_on_other_rank_blocks_update_before_host_sees_it(train_solver, monkeypatch):
    twin = add_twin_rank(monkeypatch)
    solver = train_solver()
    expected = flatten_weights(solver.net)
    twin.sum_factor = np.nan
    solver.run_iteration()
    np.testing.assert_array_equal(flatten_weights(solver.net), expected)


def test_failed_sum_aborts_all_ranks(train_solver, monkeypatch):
    add_twin_rank(monkeypatch)
    solver = train_solver()
    failing_sum = mock.Mock(side_effect=MemoryError("full"))
    monkeypatch.setattr(solver._gradient_sync._allreduce, "start_sum", failing_sum)
    monkeypatch.setattr(ranks.world, "abort", sys.exit)
    with pytest.raises(SystemExit, match="cannot be summed: full"):
        solver.run_iteration()
