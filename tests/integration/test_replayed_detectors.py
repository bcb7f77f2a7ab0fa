"""Training and detection with captured passes on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.backends.device import PRECISIONS
from caffe_lite.detection.training.data_loader import Sample
from caffe_lite.imaging.codecs import read_image
from caffe_lite.proto.weights import read_weights

from support import fake_driver
from support.detectors import copy_tiny_model, create_tiny_trainer, format_voc_object, write_voc
from support.nets import assert_close, get_param_blobs, list_captured_passes, run_without_capture
from support.paths import TINY_MODEL_DIRECTORY

TEST_NET = TINY_MODEL_DIRECTORY / "test.prototxt"
SMALL_SETTINGS = ("TRAIN.SCALES", "[96]", "TRAIN.BATCH_SIZE", "24", "TRAIN.RPN_BATCHSIZE", "16")
SOLVER_EDITS = [('"step"', '"exp"'), ("gamma: 0.1", "gamma: 0.9"), ("iter_size: 1", "iter_size: 2")]
"""They make the learning rate change in every iteration, and give each iteration two passes."""


def write_dataset(directory, object_counts):
    """Write equally large images with these numbers of objects."""
    rng = np.random.default_rng(0)
    annotations = {}
    for index, count in enumerate(object_counts):
        corners = rng.integers((1, 15), 30, (count, 2, 2)).transpose(0, 2, 1).cumsum(1)
        objects = [format_voc_object("circle", box.ravel()) for box in corners]
        annotations[str(index)] = "".join(objects)
    return write_voc(directory, annotations)


@pytest.fixture
def make_trainer(trained_weights, tmp_path):
    solver = copy_tiny_model(tmp_path, solver=SOLVER_EDITS) / "solver.prototxt"
    weights = read_weights(trained_weights)
    return lambda dataset, device: create_tiny_trainer(
        dataset, tmp_path, *SMALL_SETTINGS, solver=solver, weights=weights, device=device
    )


@pytest.mark.parametrize("precision", PRECISIONS)
def test_warm_iteration_only_uploads_and_replays(
    open_emulated_gpu, precision, make_trainer, tmp_path
):
    dataset = write_dataset(tmp_path / "data", [1, 4, 2, 9])
    solver = make_trainer(dataset, open_emulated_gpu(precision)).solver
    solver.step(5)
    solver.run_iteration()
    with fake_driver.count_calls() as calls:
        for _ in range(3):
            solver.run_iteration()
    # Outside the graphs, each pass pads the boxes, resizes the image and stores the losses.
    assert calls.keys() - {"wait"} == {"upload", "graph", "fill", "preprocess_image", "copy"}
    assert calls["graph"] == 3 * 5
    assert calls["fill"] == calls["copy"] == 3 * 2
    assert calls["wait"] <= 1  # The pinned staging buffer may wrap around to an old copy.


@pytest.mark.parametrize("precision", PRECISIONS)
def test_warm_detection_downloads_only_its_result(
    open_emulated_gpu, precision, shapes_directory, trained_weights
):
    detector = caffe.Detector(TEST_NET, trained_weights, device=open_emulated_gpu(precision))
    image = read_image(shapes_directory / "JPEGImages" / "000210.jpg")
    for _ in range(5):
        detector.detect(image)
    with fake_driver.count_calls() as calls:
        assert detector.detect(image[::-1])
    assert calls.pop("wait", 0) <= 1
    assert calls == {"upload": 2, "preprocess_image": 1, "graph": 2, "read": 1}


def copy_bottoms_between_nets(source_net, target_net, layer_name):
    """Make a layer of `target_net` check its bottoms against the source's, and then use those.

    Otherwise rounding would reorder nearly tied proposals and switch ReLUs near zero.
    """
    source_layer = source_net.layer_dict[layer_name]
    target_layer = target_net.layer_dict[layer_name]
    pending_arrays = []

    def forward_source(bottom, top):
        pending_arrays.extend(blob.values.read_host().copy() for blob in bottom)
        type(source_layer).forward(source_layer, bottom, top)

    def forward_target(bottom, top):
        for blob in bottom:
            array = pending_arrays.pop(0)
            assert_close(blob.values.read_host(), array, 2e-5)
            blob.values.assign(array)
        type(target_layer).forward(target_layer, bottom, top)

    source_layer.forward = forward_source
    target_layer.forward = forward_target


def fix_sample_order(trainer):
    """Cycle through the first five examples, except for the sixth as sample 13."""
    examples = trainer.data_loader.examples

    def get_sample(index):
        example = examples[5 if index == 13 else index % 5]
        return Sample(example, flipped=index % 3 == 0, short_side=96)

    trainer.data_loader.get_sample = get_sample


def read_param_values(solver):
    """Copy the weights without using `data`, which would make the next pass upload them."""
    return [blob.values.read_host().copy() for blob in get_param_blobs(solver.net)]


def test_replayed_training_follows_cpu_through_changes(cuda, make_trainer, tmp_path):
    """The images, the rate, a setting and the weights change, and one image exceeds a capacity."""
    dataset = write_dataset(tmp_path / "data", [1, 3, 2, 5, 1, 70])
    trainers = [make_trainer(dataset, ops) for ops in (get_cpu_ops(), cuda, cuda)]
    for trainer in trainers:
        fix_sample_order(trainer)
    solvers = [trainer.solver for trainer in trainers]
    on_cpu, replayed, eager = solvers
    for name in ("rpn_cls_score", "proposal", "fc7", "cls_score"):
        copy_bottoms_between_nets(eager.net, on_cpu.net, name)
    captured_counts = []
    for iteration in range(18):
        # Accumulated rounding would eventually select other RoIs, so all start from equal weights.
        on_cpu.net.copy_from(replayed.net.get_weights())
        eager.net.copy_from(replayed.net.get_weights())
        for solver in solvers:
            if iteration == 11:
                solver.net.cfg.TRAIN.BATCH_SIZE = 20
            if iteration == 16:
                solver.net.params["conv3"][0].data[...] *= 0.5
        initial_weights = read_param_values(replayed)
        replayed.step(1)
        run_without_capture(cuda, lambda: eager.step(1))
        on_cpu.step(1)
        captured_counts.append(len(list_captured_passes(replayed.net)))
        for name, blob in on_cpu.net.blobs.items():
            assert_close(replayed.net.blobs[name].values.read_host(), blob.data, 2e-4)
        for index, weights in enumerate(zip(*map(read_param_values, solvers))):
            cpu_update, replayed_update, eager_update = np.subtract(weights, initial_weights[index])
            assert_close(replayed_update, eager_update, 2e-3)
            if index >= 10:  # Below RoI pooling, rounding decides among nearly tied maxima.
                assert_close(replayed_update, cpu_update, 2e-3)
    assert min(captured_counts[5], captured_counts[10], captured_counts[15]) >= 4
    assert captured_counts[11] < 4


def assert_same_roi_scores(gpu_net, cpu_net):
    """Compare the RoIs' scores in any row order, because nearly tied proposals may swap."""
    cpu_rois = cpu_net.blobs["rois"].data
    gpu_rois = gpu_net.blobs["rois"].data
    gpu_rows = np.abs(cpu_rois[:, None] - gpu_rois).max(2).argmin(1)
    assert sorted(gpu_rows) == list(range(len(gpu_rois)))
    assert_close(gpu_net.blobs["cls_prob"].data[gpu_rows], cpu_net.blobs["cls_prob"].data, 1e-3)


def test_replayed_detection_follows_cpu_through_changes(cuda, shapes_directory, trained_weights):
    on_cpu = caffe.Detector(TEST_NET, trained_weights, device=get_cpu_ops())
    on_gpu = caffe.Detector(TEST_NET, trained_weights, device=cuda)
    for index, path in enumerate(sorted(shapes_directory.glob("JPEGImages/0002[01]*"))):
        for net in (on_cpu.net, on_gpu.net):
            if index == 12:
                net.cfg.TEST.NMS = 0.8
            if index == 17:
                net.params["cls_score"][1].data[2] += 2
        size = 150 if index % 2 else 160  # Both give one input size, with different scales.
        image = read_image(path)[:size, :size]
        expected = on_cpu.detect(image, max_detections=2 + index % 5)
        actual = on_gpu.detect(image, max_detections=2 + index % 5)
        assert expected
        assert [item.label for item in actual] == [item.label for item in expected]
        assert_close([item.box for item in actual], [item.box for item in expected], 2e-4)
        assert_same_roi_scores(on_gpu.net, on_cpu.net)
    assert set(list_captured_passes(on_gpu.net)) == {"forward", "final boxes"}


def test_threads_share_captured_passes(cuda, shapes_directory, trained_weights):
    detector = caffe.Detector(TEST_NET, trained_weights, device=cuda)
    paths = sorted(shapes_directory.glob("JPEGImages/00021*"))
    images = [read_image(path)[:160, :160] for path in paths]
    expected = run_without_capture(cuda, lambda: [detector.detect(image) for image in images])
    for _ in range(2):  # The second pool replays captures whose threads have exited.
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(detector.detect, images)) == expected


def test_nan_weight_stops_training_although_fused_relu_hides_it(device, shapes_directory, tmp_path):
    solver = create_tiny_trainer(shapes_directory, tmp_path, *SMALL_SETTINGS).solver
    solver.step(5)
    solver.net.params["conv2"][0].data[0, 0] = np.nan
    with pytest.raises(caffe.NonFiniteLossError):
        solver.step(3)
