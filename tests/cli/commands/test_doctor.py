"""The `doctor` command."""

import re

import pytest

from caffe_lite.backends import diagnostics
from caffe_lite.backends.cuda import libraries
from caffe_lite.backends.cuda.ops import CudaOps
from caffe_lite.backends.selftest.cases import ALL_CASES
from caffe_lite.errors import NoGpuError

from support.command_gpu import emulated_gpu as emulated_gpu
from support.command_gpu import gpu_without_bf16 as gpu_without_bf16


@pytest.fixture
def missing_cupy(monkeypatch):
    def raise_no_gpu_error():
        raise NoGpuError("a GPU needs CuPy")

    monkeypatch.setattr(libraries, "load_cupy", raise_no_gpu_error)


def test_doctor_checks_every_case_in_every_precision_on_emulated_gpu(run_command, emulated_gpu):
    status, stdout, _ = run_command("doctor")
    assert status == 0
    assert stdout.endswith("Everything agrees with the CPU.\n")
    assert re.search(
        r"GPU 0 \(emulated\) in bf16: cuBLASLt \d+; cuDNN 9.*; graph replay on", stdout
    )
    # Each of 3 precisions runs each case eagerly and replayed, but image loading is not replayed.
    assert stdout.split().count("ok") == 3 * (2 * len(ALL_CASES) - 1)


def test_doctor_names_wrong_operation_on_emulated_gpu(run_command, emulated_gpu, monkeypatch):
    apply_relu_mask = CudaOps.apply_relu_mask

    def ignore_negative_slope(ops, mask_source, x, out, negative_slope):
        apply_relu_mask(ops, mask_source, x, out, 0)

    monkeypatch.setattr(CudaOps, "apply_relu_mask", ignore_negative_slope)
    status, stdout, _ = run_command("doctor", "--precision", "fp32")
    assert status == 1
    assert re.search(r"activations +WRONG +WRONG", stdout)
    assert "activations, fp32, eager: result 1 has" in stdout
    assert "bf16" not in stdout


def test_doctor_skips_precision_that_emulated_gpu_lacks(run_command, gpu_without_bf16, monkeypatch):
    monkeypatch.setattr(diagnostics, "ALL_CASES", ALL_CASES[:1])
    status, stdout, _ = run_command("doctor")
    assert status == 0
    assert "Not checked: bf16 needs" in stdout


def test_doctor_lists_versions_and_cpu_without_gpu(run_command, missing_cupy):
    status, stdout, _ = run_command("doctor")
    assert status == 0
    assert "numba" in stdout
    assert "CPU (" in stdout
    assert "No GPU to check: a GPU needs CuPy" in stdout


def test_doctor_fails_when_requested_gpu_is_missing(run_command, missing_cupy):
    status, _, stderr = run_command("doctor", "--gpu", 0)
    assert (status, stderr) == (1, "error: --gpu 0: a GPU needs CuPy\n")
