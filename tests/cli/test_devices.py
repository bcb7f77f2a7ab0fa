"""The --precision option."""

from functools import partial

from caffe_lite.cli.commands import demo

from support.command_gpu import emulated_gpu as emulated_gpu
from support.command_gpu import gpu_without_bf16 as gpu_without_bf16
from support.paths import TINY_MODEL_DIRECTORY

TIME_IN_BF16 = ("time", TINY_MODEL_DIRECTORY / "test.prototxt", "--precision", "bf16")


def test_demo_passes_precision_to_each_command_on_emulated_gpu(
    run_command, emulated_gpu, monkeypatch
):
    write_small_dataset = partial(demo.write_shapes_dataset, train_count=4, test_count=2)
    monkeypatch.setattr(demo, "write_shapes_dataset", write_small_dataset)
    status, stdout, _ = run_command("demo", "--iters", 3, "--precision", "bf16")
    assert status == 0
    assert stdout.count("Using GPU 0 (emulated) in bf16") == 3


def test_choose_device_rejects_precision_that_emulated_gpu_lacks(run_command, gpu_without_bf16):
    status, _, stderr = run_command(*TIME_IN_BF16)
    assert status == 1
    assert "which the T4 lacks" in stderr


def test_choose_device_reports_that_cpu_ignores_precision(run_command):
    assert (
        "in fp32, its only precision" in run_command(*TIME_IN_BF16, "--cpu", "--iterations", 1)[1]
    )
