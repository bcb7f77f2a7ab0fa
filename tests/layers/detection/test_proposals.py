"""The forks' proposal layers, and the cases of ProposalLayer that the golden data lacks."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.structures.anchors import generate_base_anchors, generate_grid_anchors
from caffe_lite.structures.boxes import clip_boxes, compute_ious, decode_boxes

from support.detectors import create_tiny_trainer
from support.layer_runs import run_forward
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    get_param_blobs,
    make_net,
    randomize_blobs,
)
from support.paths import TINY_MODEL_DIRECTORY

BOTTOMS = "prob deltas im_info"
STRIDE = 8
SSH_LAYER = format_python_layer(
    "SSH.layers.proposal_layer.ProposalLayer",
    BOTTOMS,
    "rois scores",
    "{'feat_stride': 8, 'scales': [1, 2], 'ratios': [1,]}",
)


def make_rpn_outputs(map_size, image_scales):
    """Return random bottoms for two anchors per cell."""
    rng = np.random.default_rng(0)
    image_size = STRIDE * map_size
    return {
        "prob": rng.random((1, 4, map_size, map_size), np.float32),
        "deltas": rng.normal(0, 0.4, (1, 8, map_size, map_size)).astype(np.float32),
        "im_info": np.array([[image_size, image_size, *image_scales]], np.float32),
    }


def decode_all_anchors(inputs):
    """Return the box and the score of every anchor, for ratio 1 and scales 1 and 2."""
    map_size = inputs["prob"].shape[2]
    anchors = generate_grid_anchors(
        generate_base_anchors(16, [1], [1, 2]), map_size, map_size, STRIDE
    )
    boxes = decode_boxes(anchors, inputs["deltas"].transpose(0, 2, 3, 1).reshape(-1, 4))
    scores = inputs["prob"][0, 2:].transpose(1, 2, 0).ravel()
    return clip_boxes(boxes, STRIDE * map_size, STRIDE * map_size), scores


def make_pvanet_net(settings):
    text = format_inputs(prob=(1, 2, 1, 1), deltas=(1, 4, 1, 1), im_info=(1, 3))
    return make_net(text + format_layer("Proposal", BOTTOMS, "rois", settings), caffe.TEST)


@pytest.mark.parametrize("image_scales", [(1.5,), (0.5, 1.5), (1.5, 0.5)])
def test_pvanet_proposal_keeps_small_boxes_with_score_zero(device, image_scales):
    settings = "feat_stride: 8 ratio: 1 scale: 1 scale: 2 min_size: 12 nms_thresh: 0.5"
    text = format_layer("Proposal", BOTTOMS, "rois scores", f"proposal_param {{ {settings} }}")
    inputs = make_rpn_outputs(5, image_scales)
    net = run_forward(text, caffe.TEST, **inputs)

    boxes, scores = decode_all_anchors(inputs)
    min_sizes = 12 * np.array(image_scales[::-1])
    scores = np.where((boxes[:, 2:] - boxes[:, :2] + 1 >= min_sizes).all(1), scores, 0)
    keep = []
    for index in np.argsort(-scores, kind="stable"):
        if not (compute_ious(boxes[keep], boxes[[index]]) > 0.5).any():
            keep.append(index)
    assert scores[keep[-1]] == 0
    assert_close(net.blobs["rois"].data[:, 1:], boxes[keep])
    assert_close(net.blobs["scores"].data, scores[keep])


def test_pvanet_proposal_rounds_anchor_size_half_up():
    net = make_pvanet_net("proposal_param { base_size: 32 ratio: 0.5 scale: 1 }")
    assert net.graph.nodes[0].layer.geometry == "45x23 every 16 px"


def test_pvanet_proposal_rejects_missing_ratio():
    with pytest.raises(caffe.CaffeError, match="needs a ratio"):
        make_pvanet_net("")


def test_ssh_proposal_layer_keeps_best_thousand_boxes(device):
    inputs = make_rpn_outputs(23, image_scales=[3])
    net = run_forward(SSH_LAYER, caffe.TEST, **inputs)
    boxes, scores = decode_all_anchors(inputs)
    best = np.argsort(-scores, kind="stable")[:1000]
    assert_close(net.blobs["rois"].data[:, 1:], boxes[best])
    assert_close(net.blobs["scores"].data, scores[best, None])


def test_ssh_proposal_layer_rejects_phase_train():
    with pytest.raises(caffe.CaffeError, match="Use phase TEST"):
        run_forward(SSH_LAYER, caffe.TRAIN, **make_rpn_outputs(2, image_scales=[1]))


def test_proposal_layer_uses_settings_of_its_net(device):
    text = format_inputs(prob=(1, 18, 20, 20), deltas=(1, 36, 20, 20), im_info=(1, 3))
    text += format_python_layer(
        "rpn.proposal_layer.ProposalLayer", BOTTOMS, "rois", "feat_stride: 16"
    )
    caffe.cfg_from_list(["TEST.RPN_POST_NMS_TOP_N", "7"])
    nets = [make_net(text, caffe.TEST)]
    caffe.cfg.TEST.RPN_POST_NMS_TOP_N = 11
    nets += [make_net(text, caffe.TEST), make_net(text, caffe.TEST, cfg=caffe.Config())]
    for net in nets:
        randomize_blobs([net.blobs["prob"], net.blobs["deltas"]])
    assert [len(net.forward(im_info=[[320, 320, 1]])["rois"]) for net in nets] == [7, 11, 300]


def test_detection_is_empty_without_proposals(device, shapes_directory, trained_weights):
    detector = caffe.Detector(TINY_MODEL_DIRECTORY / "test.prototxt", trained_weights)
    detector.net.cfg.TEST.RPN_MIN_SIZE = 10**4
    assert detector.detect(shapes_directory / "JPEGImages" / "000000.jpg") == []
    assert detector.net.blobs["rois"].shape == (0, 5)
    assert detector.net.blobs["cls_prob"].data.shape == (0, 4)


@pytest.mark.parametrize(
    ("fraction", "has_rois"), [("0.25", True), ("0", False)], ids=["ground truth only", "no RoIs"]
)
def test_training_stays_finite_without_proposals(
    device, shapes_directory, tmp_path, fraction, has_rois
):
    overrides = "TRAIN.RPN_MIN_SIZE", "10000", "TRAIN.FG_FRACTION", fraction
    solver = create_tiny_trainer(shapes_directory, tmp_path, *overrides).solver
    solver.step(2)
    assert (solver.net.blobs["loss_cls"].data > 0) == has_rois
    assert solver.net.params["fc6"][0].diff.any() == has_rois
    assert all(np.isfinite(blob.data).all() for blob in get_param_blobs(solver.net))
