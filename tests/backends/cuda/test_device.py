"""Older GPUs, and running out of GPU memory."""

import gc

import numpy as np
import pytest

import caffe_lite as caffe

from support import fake_cupy, fake_driver
from support.detectors import create_tiny_trainer

RUNTIME = fake_cupy.cupy.cuda.runtime


def test_open_gpu_offers_only_fp32_before_ampere(open_fresh_gpu, monkeypatch):
    properties = {"name": b"T4", "major": 7, "minor": 5}
    monkeypatch.setattr(RUNTIME, "getDeviceProperties", lambda _: properties)
    assert open_fresh_gpu("tf32").name == "GPU 0 (T4) in fp32"
    with pytest.raises(caffe.CaffeError, match="bf16 needs compute capability 8"):
        open_fresh_gpu("bf16")


def test_open_gpu_requires_cuda_12_before_turing(open_fresh_gpu, monkeypatch):
    properties = {"name": b"V100", "major": 7, "minor": 0}
    monkeypatch.setattr(RUNTIME, "getDeviceProperties", lambda _: properties)
    with pytest.raises(caffe.CaffeError, match=r"V100 has compute capability 7\.0.*cuda12 extra"):
        open_fresh_gpu()
    monkeypatch.setattr(RUNTIME, "runtimeGetVersion", lambda: 12090)
    assert open_fresh_gpu().name == "GPU 0 (V100) in fp32"


def test_out_of_memory_error_names_layer_and_settings_to_reduce(
    open_emulated_gpu, shapes_directory, tmp_path, monkeypatch
):
    pattern = r"train.prototxt:\d+: layer '.*': out of memory on GPU 0 .*MAX_SIZE.*bf16"
    ops = open_emulated_gpu("fp32")
    layer_names = set()
    for free_bytes in (0.2e6, 1e6, 2e6, 3e6, 4e6, 5e6, 6e6):
        solver = create_tiny_trainer(shapes_directory, tmp_path, device=ops).solver
        gc.collect()
        memory_limit = fake_driver.state.bytes_in_use + free_bytes
        monkeypatch.setattr(fake_driver.state, "memory_limit", memory_limit)
        with pytest.raises(caffe.CaffeError, match=pattern) as raised:
            solver.step(1)
        layer_names.add(str(raised.value).split("'")[1])
        monkeypatch.setattr(fake_driver.state, "memory_limit", np.inf)
        del raised  # Its traceback holds device arrays.
    assert len(layer_names) > 3
