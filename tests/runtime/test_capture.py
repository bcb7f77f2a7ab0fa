"""Replayed passes equal eager ones, whatever changes between replays."""

import gc
from functools import partial

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.runtime import capture, defaults, registry
from caffe_lite.runtime.layer import Layer

from support import fake_driver
from support.emulation import open_emulated
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    get_param_blobs,
    list_captured_passes,
    make_net,
    randomize_blobs,
    run_without_capture,
)

XAVIER = 'weight_filler { type: "xavier" }'
CONVOLUTION = f"convolution_param {{ num_output: 8 kernel_size: 3 {XAVIER} }}"
INNER_PRODUCT = f"inner_product_param {{ num_output: 3 {XAVIER} }}"
SMALL_NET = (
    "force_backward: true "
    + format_inputs(x=(2, 8, 6, 6), label=(2,))
    + format_layer("Convolution", "x", "conv", CONVOLUTION)
    + format_layer("BatchNorm", "conv", "norm")
    + format_layer("ReLU", "norm", "norm", name="relu")
    + format_layer("LRN", "norm", "lrn")
    + format_layer("Pooling", "lrn", "pool", "pooling_param { global_pooling: true }")
    + format_layer("Dropout", "pool", "pool", name="drop")
    + format_layer("InnerProduct", "pool", "fc", INNER_PRODUCT)
    + format_layer("SoftmaxWithLoss", "fc label", "loss")
)


def forward_random_input(net, seed, height):
    x = np.random.default_rng(seed).standard_normal((2, 8, height, 6))
    net.forward(x=x, label=np.array([seed % 3, 1]))


def randomize_layer(net, seed, name):
    randomize_blobs(net.params[name], seed, scale=0.3)


def scale_weights_on_device(net, seed):
    net.params["conv"][0].gpu_data[...] *= 0.9


def run_partial_passes(net, seed):
    net.forward(start="lrn")
    net.backward(end="pool")
    net.backward(start="lrn")


def set_loss_weight(net, seed):
    net.blobs["loss"].diff[...] = seed % 4


FREQUENT_ACTIONS = [
    partial(forward_random_input, height=6),
    partial(forward_random_input, height=5),
    lambda net, seed: net.backward(),
]
ACTIONS = [
    *FREQUENT_ACTIONS * 4,
    lambda net, seed: net.clear_param_diffs(),
    partial(randomize_layer, name="conv"),
    partial(randomize_layer, name="fc"),
    scale_weights_on_device,
    run_partial_passes,
    set_loss_weight,
    lambda net, seed: net.forward(),
]


def assert_same_blobs(actual_net, expected_net):
    actual_blobs = [*actual_net.blobs.values(), *get_param_blobs(actual_net)]
    expected_blobs = [*expected_net.blobs.values(), *get_param_blobs(expected_net)]
    for actual, expected in zip(actual_blobs, expected_blobs):
        assert_close(actual.data, expected.data, 1e-6)
        assert_close(actual.diff, expected.diff, 1e-6)


@pytest.mark.parametrize(("seed", "precision"), list(enumerate(["fp32", "bf16"] * 4)))
def test_replay_equals_eager_execution_for_random_call_sequence(open_cuda, precision, seed):
    ops = open_cuda(precision)
    rng = np.random.default_rng(seed)
    replayed = make_net(SMALL_NET, device=ops, seed=1)
    eager = make_net(SMALL_NET, device=ops, seed=1)
    for index, action in enumerate([ACTIONS[0], *rng.choice(ACTIONS, 120)]):
        action(replayed, index)
        run_without_capture(ops, partial(action, eager, index))
        if rng.random() < 0.2:
            assert_same_blobs(replayed, eager)
    assert_same_blobs(replayed, eager)
    assert set(list_captured_passes(replayed)) == {"forward", "backward"}


def test_inputs_are_validated_before_during_and_after_capture(cuda, caplog):
    net = make_net(SMALL_NET, device=cuda)
    for _ in range(6):
        net.forward(label=np.array([0, 1]))
        with pytest.raises(caffe.CaffeError, match="layer 'loss': label 3 "):
            net.forward(label=np.array([0, 3]))
    assert list_captured_passes(net)
    assert not caplog.records


def test_cache_bounds_passes_and_device_memory(open_emulated_gpu, monkeypatch):
    monkeypatch.setattr(capture, "MAX_CACHED_PASSES", 6)
    ops = open_emulated("fp32")  # A new device, whose memory no other test has used
    net = make_net(format_inputs(x=(1, 8)) + format_layer("BatchNorm", "x", "y"), device=ops)
    used_bytes = {}
    gc.collect()
    for size in [*range(33, 65), *range(63, 32, -1)]:
        for _ in range(3):
            net.forward(x=np.ones((500 * size, 8)))
        used_bytes.setdefault(size, ops.get_used_memory())
        assert len(net.capture_cache.passes) <= 6
    assert list_captured_passes(net)
    assert ops.get_used_memory() <= used_bytes[64]
    largest_blob_bytes = 500 * 64 * 8 * 4
    assert used_bytes[64] - used_bytes[33] < 8 * largest_blob_bytes  # Not one blob for each size


def run_training_pass(net, seed):
    randomize_blobs([net.blobs["x"]], seed)
    net.clear_param_diffs()
    net.forward()
    net.backward()


def test_pass_that_needs_host_stays_eager_without_warning(cuda, monkeypatch, caplog):
    monkeypatch.setattr(cuda, "cublaslt", None)
    cpu_net = make_net(SMALL_NET, device=get_cpu_ops(), seed=0)
    gpu_net = make_net(SMALL_NET, device=cuda, seed=0)
    for seed in range(6):
        run_training_pass(cpu_net, seed)
        run_training_pass(gpu_net, seed)
        assert_close(gpu_net.blobs["x"].diff, cpu_net.blobs["x"].diff, 1e-4)
        assert_close(gpu_net.params["norm"][2].data, cpu_net.params["norm"][2].data)
    assert not list_captured_passes(gpu_net)
    assert not caplog.records


def test_failed_capture_warns_once_and_keeps_results(open_emulated_gpu, monkeypatch, caplog):
    def fail_capture(stream):
        fake_driver.state.recording = None
        raise RuntimeError("cudaErrorStreamCaptureInvalidated")

    monkeypatch.setattr(fake_driver.Stream, "end_capture", fail_capture)
    cpu_net = make_net(SMALL_NET, device=get_cpu_ops(), seed=0)
    gpu_net = make_net(SMALL_NET, device=open_emulated_gpu("fp32"), seed=0)
    for seed in range(6):
        run_training_pass(cpu_net, seed)
        run_training_pass(gpu_net, seed)
        assert_close(gpu_net.params["conv"][0].diff, cpu_net.params["conv"][0].diff, 1e-4)
    assert len(caplog.records) == 1
    assert "CaptureInvalidated" in caplog.text


def test_layer_is_not_replayed_unless_replayable(cuda, monkeypatch):
    class CountingLayer(Layer):
        call_count = 0

        def forward(self, bottom, top):
            self.call_count += 1
            top[0].values.write()[...] = bottom[0].values.read() * self.call_count

    entry = registry.LayerEntry(CountingLayer, param_blocks=(), origin=registry.OURS)
    monkeypatch.setitem(registry.load_entries(), "Counting", entry)
    net = make_net(format_inputs(x=(1,)) + format_layer("Counting", "x", "y"), device=cuda)
    assert [net.forward(x=np.ones(1))["y"].item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]


def test_net_captures_again_after_moving_to_cpu_and_back(cuda, monkeypatch):
    monkeypatch.setattr(defaults, "get_gpu_ops", lambda *_: cuda)
    net = make_net(format_inputs(x=(3,)) + format_layer("ReLU", "x", "y"))
    expected = net.forward(x=np.arange(3))["y"].copy()
    for _ in range(2):
        caffe.set_mode_gpu()
        for _ in range(5):
            assert_close(net.forward()["y"], expected)
        assert list_captured_passes(net)
        caffe.set_mode_cpu()
        net.forward()


def test_replay_applies_loss_weight_to_top_of_changing_shape(cuda):
    settings = "inner_product_param { num_output: 1 } loss_weight: 2"
    text = format_inputs(x=(1, 4)) + format_layer("InnerProduct", "x", "y", settings)
    net = make_net(text, device=cuda)
    for row_count in [2, 3] * 8:
        net.clear_param_diffs()
        net.forward(x=np.ones((row_count, 4)))
        net.backward()
        assert net.params["y"][1].diff == 2 * row_count
    assert set(list_captured_passes(net)) == {"forward", "backward"}


def test_setting_changed_only_during_partial_pass_invalidates_capture(cuda):
    target_layer = format_python_layer(
        "rpn.proposal_target_layer.ProposalTargetLayer",
        "clipped gt_boxes",
        "rois labels targets inside_weights outside_weights",
        "num_classes: 2",
    )
    text = format_inputs(proposals=(3, 5), gt_boxes=(1, 5))
    net = make_net(text + format_layer("ReLU", "proposals", "clipped") + target_layer, device=cuda)
    for _ in range(5):
        net.forward(gt_boxes=[[0, 0, 30, 30, 1]])
    net.cfg.TRAIN.BBOX_INSIDE_WEIGHTS = (2.0,) * 4
    assert net.forward(start="rois")["inside_weights"].max() == 2
    net.cfg.TRAIN.BBOX_INSIDE_WEIGHTS = (1.0,) * 4
    assert net.forward()["inside_weights"].max() == 1


def test_size_without_cudnn_plan_trains_with_current_weights(
    open_emulated_gpu, write_file, monkeypatch
):
    ops = open_emulated_gpu("fp32")
    run_convolution = ops.cudnn.run_convolution

    def run_unless_height_is_5(direction, window, x, *arguments):
        return x.shape[1] > 5 and run_convolution(direction, window, x, *arguments)

    monkeypatch.setattr(ops.cudnn, "run_convolution", run_unless_height_is_5)
    write_file("net", SMALL_NET.replace("dim: 8", "dim: 3").replace("BatchNorm", "ReLU"))
    path = write_file("solver", 'net: "net" base_lr: 0.1 lr_policy: "fixed" random_seed: 1')
    cpu_solver = caffe.Solver(path, device=get_cpu_ops())
    gpu_solver = caffe.Solver(path, device=ops)
    # If the fallback had to grow its workspaces, that alone would invalidate the captures.
    for workspace in ("columns", "weight_gradient"):
        ops.get_workspace(workspace, (1 << 13,))
    for seed, height in enumerate([6] * 8 + [5] * 6):
        for solver in (cpu_solver, gpu_solver):
            solver.net.blobs["x"].reshape(2, 3, height, 6)
            randomize_blobs([solver.net.blobs["x"]], seed)
            solver.step(1)
    assert_close(cpu_solver.net.params["conv"][0].data, gpu_solver.net.params["conv"][0].data, 1e-4)
