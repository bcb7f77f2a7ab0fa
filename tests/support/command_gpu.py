"""Fixtures with which commands find an emulated GPU."""

import pytest

from caffe_lite import backends
from caffe_lite.cli import devices

from support import fake_cupy
from support.emulation import emulate_cuda


@pytest.fixture
def emulated_gpu(open_emulated_gpu, tmp_path, monkeypatch):
    # Bypass the cache of opened GPUs, so that later tests do not find this one.
    monkeypatch.setattr(devices, "get_gpu_ops", backends.get_gpu_ops.__wrapped__)
    with emulate_cuda(tmp_path / "cache"):
        yield


@pytest.fixture
def gpu_without_bf16(emulated_gpu, monkeypatch):
    properties = {"name": b"T4", "major": 7, "minor": 5}
    monkeypatch.setattr(fake_cupy.cupy.cuda.runtime, "getDeviceProperties", lambda _: properties)
