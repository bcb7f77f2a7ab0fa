"""The random sampling of ProposalTargetLayer, which the golden cases do not exercise."""

import numpy as np
import pytest
from scipy import stats

import caffe_lite as caffe
from caffe_lite.structures.boxes import compute_ious

from support.layer_runs import (
    GT_BOXES,
    assert_devices_sample_alike,
    format_roi_sampler,
    make_train_config,
)
from support.nets import format_inputs, make_net


def make_jittered_proposals(count):
    jitter = np.random.default_rng(0).normal(0, 8, (count, 4))
    boxes = GT_BOXES[np.arange(count) % len(GT_BOXES), :4] + jitter
    return np.pad(boxes, ((0, 0), (1, 0))).astype(np.float32)


NET = format_inputs(proposals=(1, 5), gt_boxes=(1, 5)) + format_roi_sampler(class_count=3)
PROPOSALS = make_jittered_proposals(300)
INPUTS = {"proposals": PROPOSALS, "gt_boxes": GT_BOXES}


@pytest.mark.parametrize(
    ("sample_size", "fraction"), [(128, 0.25), (10, 0.25), (290, 0.9), (999, 0.25)]
)
def test_sample_respects_batch_size_and_foreground_fraction(device, sample_size, fraction):
    net = make_net(NET, cfg=make_train_config(BATCH_SIZE=sample_size, FG_FRACTION=fraction))
    outputs = net.forward(**INPUTS)
    candidates = np.vstack([PROPOSALS[:, 1:], GT_BOXES[:, :4]])
    best_ious = compute_ious(candidates, GT_BOXES[:, :4]).max(1)
    is_background = (best_ious >= 0.1) & (best_ious < 0.5)
    foreground_count = min(round(sample_size * fraction), (best_ious >= 0.5).sum())
    background_count = min(sample_size - foreground_count, is_background.sum())

    rois = outputs["rois"]
    assert len(rois) == foreground_count + background_count
    assert len(np.unique(rois, axis=0)) == len(rois)
    ious = compute_ious(rois[:, 1:], GT_BOXES[:, :4])
    foreground_labels = GT_BOXES[ious[:foreground_count].argmax(1), 4].tolist()
    assert outputs["labels"].tolist() == foreground_labels + [0] * background_count
    assert (ious[:foreground_count].max(1) >= 0.5).all()
    assert (ious[foreground_count:].max(1) < 0.5).all()


def test_sample_is_uniform_within_foreground_and_background():
    net = make_net(NET, cfg=make_train_config(BATCH_SIZE=16), seed=1)
    sampled_rows = []
    for _ in range(1000):
        outputs = net.forward(**INPUTS)
        sampled_rows.append(np.column_stack([outputs["labels"] > 0, outputs["rois"]]))
    unique_rows, counts = np.unique(np.vstack(sampled_rows), axis=0, return_counts=True)
    assert len(unique_rows) > 290
    for is_foreground in (False, True):
        assert stats.chisquare(counts[unique_rows[:, 0] == is_foreground]).pvalue > 0.01


def test_sample_is_same_on_both_devices(cuda):
    assert_devices_sample_alike(NET, make_train_config(BATCH_SIZE=16), cuda, **INPUTS)


def test_sample_is_all_background_without_objects(device):
    net = make_net(NET, cfg=make_train_config(BG_THRESH_LO=0))
    outputs = net.forward(proposals=PROPOSALS, gt_boxes=np.empty((0, 5)))
    assert outputs["labels"].tolist() == [0] * 128


@pytest.mark.parametrize(
    "gt_box",
    [[9, 9, 3, 20, 1], [0, 0, np.nan, 9, 1], [0, 0, 9, 9, 3]],
    ids=["negative width", "NaN", "class out of range"],
)
def test_forward_rejects_invalid_ground_truth(device, gt_box):
    with pytest.raises(caffe.CaffeError, match=r"net:3: layer 'rois': ground truth \["):
        make_net(NET).forward(proposals=PROPOSALS, gt_boxes=np.float32([gt_box]))
