"""Whole nets on the CUDA backend, against the CPU."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.proto.weights import read_weights
from caffe_lite.runtime import defaults

from support.detectors import create_tiny_trainer
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    list_captured_passes,
    make_net,
    randomize_blobs,
)
from support.paths import REPOSITORY_ROOT, TINY_MODEL_DIRECTORY


@pytest.mark.with_fallback
def test_training_matches_cpu_with_sampling_and_padding(
    cuda, shapes_directory, trained_weights, tmp_path
):
    weights = read_weights(trained_weights)
    # With this threshold, fewer RoIs than the capacity remain. Anchors are still subsampled.
    settings = "TRAIN.BG_THRESH_LO", "0.3", "TRAIN.BATCH_SIZE", "100"
    solvers = [
        create_tiny_trainer(
            shapes_directory, tmp_path, *settings, weights=weights, device=ops
        ).solver
        for ops in (get_cpu_ops(), cuda)
    ]
    for solver in solvers:
        solver.step(1)
    padded = solvers[1].net._executor.blobs["rois"]
    assert padded.shape[0] < padded.values.shape[0] == 100
    assert solvers[0].smoothed_loss == pytest.approx(solvers[1].smoothed_loss, rel=1e-4)
    # Before max pooling, gradients depend on how near ties round, so those layers are left out.
    for name in ("rpn_conv/3x3", "rpn_cls_score", "rpn_bbox_pred", "fc6", "cls_score", "bbox_pred"):
        for expected, actual in zip(*(solver.net.params[name] for solver in solvers)):
            assert_close(actual.diff, expected.diff, 2e-4)


@pytest.mark.with_fallback
def test_detections_match_cpu(cuda, shapes_directory, trained_weights):
    image = shapes_directory / "JPEGImages" / "000210.jpg"
    prototxt = TINY_MODEL_DIRECTORY / "test.prototxt"
    expected, actual = (
        caffe.Detector(prototxt, trained_weights, device=ops).detect(image)
        for ops in (get_cpu_ops(), cuda)
    )
    assert expected
    assert [detection.label for detection in actual] == [detection.label for detection in expected]
    assert_close(
        [detection.box for detection in actual], [detection.box for detection in expected], 2e-4
    )


@pytest.mark.parametrize(
    ("head", "stays_padded"),
    [
        (format_layer("Scale", "fc", "y", "scale_param { bias_term: true }"), True),
        (
            format_layer("Reshape", "fc", "y", "reshape_param { shape { dim: 0 dim: 2 dim: -1 } }"),
            True,
        ),
        (format_layer("Concat", "fc fc", "y"), True),
        (format_layer("Concat", "fc fc", "y", "concat_param { axis: 0 }"), False),
        (format_layer("BatchNorm", "fc", "y"), False),
        (format_layer("Softmax", "fc", "y", "softmax_param { axis: 0 }"), False),
        (format_layer("Reshape", "fc", "y", "reshape_param { shape { dim: -1 } }"), False),
        (format_layer("ReLU", "fc", "y", "loss_weight: 2"), False),
    ],
)
def test_padding_rows_do_not_affect_results(cuda, head, stays_padded):
    text = "force_backward: true " + format_inputs(p=(1, 18, 4, 5), d=(1, 36, 4, 5), info=(1, 3))
    text += format_python_layer(
        "rpn.proposal_layer.ProposalLayer", "p d info", "rois", "feat_stride: 16"
    )
    text += format_layer(
        "ROIPooling",
        "d rois",
        "pool",
        "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.0625 }",
    )
    text += (
        format_layer("InnerProduct", "pool", "fc", "inner_product_param { num_output: 4 }") + head
    )
    nets = [make_net(text, caffe.TRAIN, device=ops) for ops in (get_cpu_ops(), cuda)]
    for net in nets:
        randomize_blobs([net.blobs["p"], net.blobs["d"], *net.params["fc"]], scale=0.3)
        y = net.forward(info=[[64, 80, 1]])["y"]
        net.backward(y=np.random.default_rng(0).standard_normal(y.shape))
    assert (nets[1].blobs["rois"].values.row_count is not None) == stays_padded
    assert 1 < nets[1].blobs["rois"].shape[0] < 180
    assert_close(nets[1].blobs["y"].data, nets[0].blobs["y"].data, 1e-4)
    for expected, actual in zip(*([net.blobs["d"], net.params["fc"][0]] for net in nets)):
        assert_close(actual.diff, expected.diff, 1e-4)


def test_net_follows_set_mode(cuda, monkeypatch):
    monkeypatch.setattr(defaults, "get_gpu_ops", lambda device_id, precision: cuda)
    settings = 'convolution_param { num_output: 2 kernel_size: 2 weight_filler { type: "xavier" } }'
    net = make_net(format_inputs(x=(1, 3, 4, 4)) + format_layer("Convolution", "x", "y", settings))
    randomize_blobs([net.blobs["x"]])
    expected = net.forward()["y"].copy()
    with pytest.raises(caffe.CaffeError, match="set_mode_gpu"):
        net.blobs["y"].gpu_data  # noqa: B018
    caffe.set_mode_gpu()
    assert_close(net.forward()["y"], expected)
    view = net.blobs["x"].gpu_data
    assert view.shape == (1, 3, 4, 4)
    view *= 2
    caffe.set_mode_cpu()
    assert_close(net.forward()["y"], 2 * expected)


def test_set_device_selects_gpu_before_or_after_set_mode(monkeypatch):
    monkeypatch.setattr(defaults, "get_gpu_ops", lambda device_id, precision: device_id)
    caffe.set_device(2)
    assert defaults.process_defaults.get_ops() is get_cpu_ops()
    caffe.set_mode_gpu()
    assert defaults.process_defaults.get_ops() == 2
    caffe.set_device(1)
    assert defaults.process_defaults.get_ops() == 1


def test_zf_training_matches_cpu_when_replayed(cuda, shapes_directory, tmp_path):
    """ZF has the LRN, overlapping pooling and dropout that the tiny net lacks."""
    zf_directory = REPOSITORY_ROOT / "models/pascal_voc/ZF/faster_rcnn_end2end"
    path = tmp_path / "solver.prototxt"
    narrow_text = (
        (zf_directory / "train.prototxt").read_text().replace("num_output: 4096", "num_output: 256")
    )
    (tmp_path / "train.prototxt").write_text(narrow_text)
    path.write_text(
        (zf_directory / path.name)
        .read_text()
        .replace(f"{zf_directory.relative_to(REPOSITORY_ROOT)}/", "")
    )
    settings = "TRAIN.SCALES", "[200]", "TRAIN.BATCH_SIZE", "8"
    solvers = []
    for ops, step_count in ((cuda, 4), (get_cpu_ops(), 1)):
        trainer = create_tiny_trainer(
            shapes_directory, tmp_path, *settings, solver=path, init="msra", device=ops
        )
        solver = trainer.solver
        examples = trainer.data_loader.examples
        examples[:] = examples[:1] * len(examples)  # One image size, so that passes replay.
        solver.param.base_lr = 0  # Both take their last step from the same weights.
        solver.iter = 4 - step_count
        solver.step(step_count)
        solvers.append(solver)
    cuda_net, cpu_net = (solver.net for solver in solvers)
    assert len(list_captured_passes(cuda_net)) >= 3
    assert_close(cuda_net.losses.read_host(), cpu_net.losses.read_host(), 1e-4)
    for name in ("conv1", "conv2", "conv5", "rpn_conv/3x3", "fc6", "bbox_pred"):
        expected, actual = (net.params[name][0].diff.ravel() for net in (cpu_net, cuda_net))
        # Compare by norm, since rounding decides near ties in max pooling.
        assert np.linalg.norm(actual - expected) < 5e-3 * np.linalg.norm(expected)
