"""The random sampling of AnchorTargetLayer, which the golden cases do not exercise."""

import numpy as np
import pytest
from scipy import stats

from support.layer_runs import GT_BOXES, IM_INFO, assert_devices_sample_alike, make_train_config
from support.nets import format_inputs, format_python_layer, make_net

NET = format_inputs(scores=(1, 18, 8, 8), gt_boxes=(1, 5), im_info=(1, 3)) + format_python_layer(
    "rpn.anchor_target_layer.AnchorTargetLayer",
    "scores gt_boxes im_info",
    "labels targets inside outside",
    "{feat_stride: 16, scales: [1, 2, 3]}",
)
INPUTS = {"gt_boxes": GT_BOXES, "im_info": IM_INFO}


def make_anchor_net(**settings):
    return make_net(NET, cfg=make_train_config(RPN_POSITIVE_OVERLAP=0.4, **settings), seed=1)


def compute_unsampled_labels():
    return make_anchor_net(RPN_BATCHSIZE=10**6).forward(**INPUTS)["labels"]


@pytest.mark.parametrize(
    ("sample_size", "fraction"), [(16, 0.5), (15, 0.3), (120, 0.9), (9999, 0.5), (8, 0)]
)
def test_sample_respects_batch_size_and_foreground_fraction(device, sample_size, fraction):
    all_labels = compute_unsampled_labels()
    net = make_anchor_net(RPN_BATCHSIZE=sample_size, RPN_FG_FRACTION=fraction)
    outputs = net.forward(**INPUTS)
    labels = outputs["labels"]
    foreground_count = min(int(sample_size * fraction), (all_labels == 1).sum())
    assert (labels == 1).sum() == foreground_count
    assert (labels == 0).sum() == min(sample_size - foreground_count, (all_labels == 0).sum())
    assert ((labels == all_labels) | (labels == -1)).all()
    assert outputs["inside"].sum() == 4 * foreground_count
    assert outputs["outside"].sum() == pytest.approx(4)


def test_sample_is_uniform_within_each_label():
    all_labels = compute_unsampled_labels()
    net = make_anchor_net(RPN_BATCHSIZE=16)
    sample_counts = sum(net.forward(**INPUTS)["labels"] >= 0 for _ in range(1500))
    for label in (0, 1):
        assert (all_labels == label).sum() > 16
        assert stats.chisquare(sample_counts[all_labels == label]).pvalue > 0.01


def test_sample_is_same_on_both_devices(cuda):
    assert_devices_sample_alike(NET, make_train_config(RPN_BATCHSIZE=16), cuda, **INPUTS)


def test_all_anchors_are_ignored_if_none_is_inside_image(device):
    net = make_anchor_net()
    outputs = net.forward(gt_boxes=np.float32([[1, 1, 8, 8, 1]]), im_info=[[10, 128, 1]])
    assert (outputs["labels"] == -1).all()
    for name in ("targets", "inside", "outside"):
        assert not outputs[name].any()


def test_sample_is_all_background_without_objects(device):
    net = make_anchor_net(RPN_BATCHSIZE=32)
    labels = net.forward(gt_boxes=np.empty((0, 5)), im_info=IM_INFO)["labels"]
    assert (labels == 0).sum() == 32
    assert labels.max() == 0
