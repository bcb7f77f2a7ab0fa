"""A write that fails part way gives one clear error, in whichever package it happens."""

import sys

import numba
import pytest

import caffe_lite as caffe
from caffe_lite.backends.cpu.jit import kernel

from support.file_limits import limit_file_size
from support.paths import TINY_MODEL_DIRECTORY

TEST_NET = TINY_MODEL_DIRECTORY / "test.prototxt"


@pytest.mark.parametrize("name", ["net.svg", "net.dot"])
def test_draw_reports_write_error(run_command, name):
    if name.endswith(".svg"):
        pytest.importorskip("pygraphviz")
    with limit_file_size(100):
        status, _, stderr = run_command("draw", TEST_NET, name)
    assert status == 1
    assert "cannot write this file: File too large" in stderr


def test_inspect_reports_write_error_of_standard_output(run_command, monkeypatch):
    with open("report.json", "w") as report, monkeypatch.context() as patch, limit_file_size(100):
        patch.setattr(sys, "stdout", report)
        status, _, stderr = run_command("inspect", TEST_NET, "--json")
    assert status == 1
    assert stderr.endswith("File too large\n")


def test_save_hdf5_reports_write_error_and_leaves_no_file(tmp_path):
    net = caffe.Net(TEST_NET, caffe.TEST)
    with limit_file_size(3000), pytest.raises(caffe.CaffeError, match=r"file: File too large$"):
        net.save_hdf5(tmp_path / "net.h5")
    assert not list(tmp_path.iterdir())


def test_kernel_runs_if_its_cache_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    increment = kernel(lambda value: value + 1)
    with limit_file_size(10):
        result = increment(1)
    assert result == 2
