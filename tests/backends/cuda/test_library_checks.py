"""The checks that enable cuBLASLt, cuDNN and graph replay, and running without them."""

import importlib
import logging

import pytest

from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.cuda import cudnn, libraries
from caffe_lite.backends.selftest import cases
from caffe_lite.backends.selftest.runner import KernelCheck

from support import fake_cupy, fake_driver


def assert_gemm_and_convolution_match_cpu(ops):
    for case in (cases.prepare_convolutions, cases.prepare_gemm):
        expected = KernelCheck(case, get_cpu_ops(), cases.ODD_SIZE, ops.precision).run_eagerly()
        check = KernelCheck(case, ops, cases.ODD_SIZE, ops.precision)
        assert check.describe_mismatch(expected, replay=False) is None


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_operations_fall_back_when_library_has_no_plan(open_fresh_gpu, monkeypatch, precision):
    from support import fake_cublaslt

    ops = open_fresh_gpu(precision)
    list_candidates = ops.cudnn.list_candidates

    def list_fewer_candidates(key):
        return [] if key.has_relu or key.window.stride_h > 1 else list_candidates(key)

    monkeypatch.setattr(ops.cudnn, "list_candidates", list_fewer_candidates)
    monkeypatch.setattr(ops.cudnn, "_fastest_engines", {})
    monkeypatch.setattr(fake_cublaslt.load(), "matmul_algo_get_heuristic", lambda *_: None)
    with fake_driver.count_calls() as calls:
        assert_gemm_and_convolution_match_cpu(ops)
    assert {"cuDNN", "im2col", "cupy.matmul"} <= calls.keys()


def break_cudnn(monkeypatch):
    monkeypatch.setattr("support.fake_cudnn._compute_convolution", lambda node, x, w, y: None)


def break_cublaslt(monkeypatch):
    from support import fake_cublaslt

    monkeypatch.setattr(fake_cublaslt.load(), "matmul", lambda *_: 1 / 0)


def break_replay(monkeypatch):
    """Run only a graph's first launch, so that it keeps the results of the captured inputs."""
    launch = fake_driver.Graph.launch

    def launch_once(graph):
        launch(graph)
        graph._nodes.clear()

    monkeypatch.setattr(fake_driver.Graph, "launch", launch_once)


@pytest.mark.parametrize(
    ("name", "break_fast_path"),
    [("cuDNN", break_cudnn), ("cuBLASLt", break_cublaslt), ("graph replay", break_replay)],
)
def test_open_gpu_reports_and_disables_wrong_fast_path(
    open_fresh_gpu, name, break_fast_path, monkeypatch, caplog
):
    break_fast_path(monkeypatch)
    for is_cached in (False, True):
        caplog.clear()
        with caplog.at_level(logging.WARNING), fake_driver.count_calls() as calls:
            ops = open_fresh_gpu()
        assert ("im2col" in calls) != is_cached
        assert [message.split(" is off")[0] for message in caplog.messages] == [name]
        assert sum(map(bool, (ops.cudnn, ops.cublaslt, ops.can_capture))) == 2
        assert_gemm_and_convolution_match_cpu(ops)


def test_open_gpu_checks_again_after_new_version_or_corrupt_cache(
    open_fresh_gpu, monkeypatch, tmp_path
):
    def runs_checks(precision="fp32"):
        with fake_driver.count_calls() as calls:
            open_fresh_gpu(precision)
        return "im2col" in calls

    assert [runs_checks(), runs_checks(), runs_checks("bf16")] == [True, False, True]
    for path in tmp_path.rglob("*.json"):
        path.write_text("{")
    assert [runs_checks(), runs_checks()] == [True, False]
    monkeypatch.setattr(fake_cupy.cupy.cuda.runtime, "driverGetVersion", lambda: 13010)
    assert runs_checks()


def test_open_gpu_does_not_cache_allocation_failure(open_fresh_gpu, monkeypatch):
    def fail_to_allocate(*_):
        raise RuntimeError("CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED")

    with monkeypatch.context() as patch:
        patch.setattr(cudnn.Cudnn, "run_convolution", fail_to_allocate)
        assert open_fresh_gpu().cudnn is None
    assert open_fresh_gpu().cudnn is not None


def test_open_gpu_names_extra_to_install_when_library_is_missing(
    open_fresh_gpu, monkeypatch, caplog
):
    with monkeypatch.context() as patch:
        patch.setattr(libraries, "load_cudnn", lambda: importlib.import_module("no_cudnn"))
        ops = open_fresh_gpu()
    assert "cuDNN is off" in caplog.text
    assert "cuda12 or cuda13 extra" in caplog.text
    assert ops.cublaslt
    assert ops.can_capture
    assert_gemm_and_convolution_match_cpu(ops)
