"""Both forms of online hard example mining, compared with their definitions."""

import numpy as np
import pytest
from scipy.special import huber, softmax

import caffe_lite as caffe
from caffe_lite.structures.boxes import compute_ious

from support.layer_runs import run_forward
from support.nets import assert_close, format_inputs, format_layer, format_python_layer, make_net

TWO_ROIS_PER_IMAGE = "box_annotator_ohem_param { roi_per_img: 2 ignore_label: -7 }"


@pytest.mark.parametrize("roi_count", [0, 8])
def test_box_annotator_keeps_hardest_rois_of_each_image(device, roi_count):
    inputs = {
        "rois": np.pad([[0], [2], [0], [0], [2], [1], [2], [0]], ((0, 0), (0, 4))),
        "losses": np.reshape([1, 9, 3, 1, 8, 0, np.nan, 0.5], (8, 1, 1, 1)),
        "labels": np.arange(8),
        "weights": np.arange(24).reshape(8, 3) + 1,
    }
    text = format_layer(
        "BoxAnnotatorOHEM", " ".join(inputs), "hard_labels hard_weights", TWO_ROIS_PER_IMAGE
    )
    net = run_forward(text, **{name: array[:roi_count] for name, array in inputs.items()})
    expected_labels = np.array([0, 1, 2, -7, -7, 5, 6, -7])
    expected_weights = np.where(expected_labels[:, None] >= 0, inputs["weights"], 0)
    assert_close(net.blobs["hard_labels"].data, expected_labels[:roi_count])
    assert_close(net.blobs["hard_weights"].data, expected_weights[:roi_count])


@pytest.mark.parametrize(
    ("bottoms", "settings", "message"),
    [
        ("rois column column rois", "", "needs roi_per_img"),
        ("rois rois column rois", TWO_ROIS_PER_IMAGE, r"must have shape \(4, 1\)"),
    ],
)
def test_box_annotator_rejects_invalid_settings_or_shapes(bottoms, settings, message):
    text = format_inputs(rois=(4, 5), column=(4,))
    with pytest.raises(caffe.CaffeError, match=message):
        make_net(text + format_layer("BoxAnnotatorOHEM", bottoms, "y z", settings))


def make_mining_inputs(roi_count):
    """Return the seven bottoms of an OHEMDataLayer, for two images and three classes."""
    rng = np.random.default_rng(0)
    boxes = (rng.integers(0, 9, (roi_count, 2, 2)) + np.array([[0], [20]])).cumsum(1)
    deltas, targets, inside, outside = rng.standard_normal((4, roi_count, 12))
    return {
        "prob": softmax(3 * rng.standard_normal((roi_count, 3)), 1),
        "deltas": deltas,
        "rois": np.column_stack([rng.integers(0, 2, roi_count), boxes.reshape(roi_count, 4)]),
        "labels": rng.integers(0, 3, roi_count),
        "targets": targets,
        "inside": inside,
        "outside": abs(outside),
    }


def run_data_layer(inputs):
    tops = " ".join(f"hard_{name}" for name in list(inputs)[2:])
    text = format_python_layer(
        "roi_data_layer.layer.OHEMDataLayer", " ".join(inputs), tops, "num_classes: 3"
    )
    return run_forward(text, **inputs)


def compute_reference_losses(inputs):
    labels = inputs["labels"]
    losses = -np.log(inputs["prob"][np.arange(len(labels)), labels])
    if "targets" in inputs:
        errors = inputs["inside"] * (inputs["deltas"] - inputs["targets"])
        losses += (labels > 0) * (inputs["outside"] * huber(1, errors)).sum(1)
    return losses


def select_reference_rois(inputs, order, sample_size, iou_threshold):
    rois = inputs["rois"]
    labels = inputs["labels"]
    suppresses = (labels == labels[:, None]) & (rois[:, 0] == rois[:, :1])
    suppresses &= compute_ious(rois[:, 1:], rois[:, 1:]) > iou_threshold
    selected = []
    for index in order:
        if len(selected) < sample_size and not suppresses[index, selected].any():
            selected.append(index)
    return selected


@pytest.mark.parametrize(
    ("roi_count", "bottom_count", "sample_size", "iou_threshold"),
    [(60, 7, 16, 0.7), (60, 7, 16, None), (60, 4, 64, 0.5), (0, 7, 16, 0.7)],
)
def test_data_layer_selects_hardest_rois_after_nms(
    device, roi_count, bottom_count, sample_size, iou_threshold
):
    uses_nms = iou_threshold is not None
    caffe.cfg.TRAIN.BATCH_SIZE = sample_size
    caffe.cfg.TRAIN.OHEM_USE_NMS = uses_nms
    caffe.cfg.TRAIN.OHEM_NMS_THRESH = iou_threshold if uses_nms else 0.1
    inputs = dict(list(make_mining_inputs(roi_count).items())[:bottom_count])
    order = np.argsort(-compute_reference_losses(inputs)).tolist()
    selected = select_reference_rois(inputs, order, sample_size, iou_threshold if uses_nms else 1)
    if uses_nms and roi_count:
        assert selected != order[:sample_size], "the inputs must give NMS something to suppress"

    net = run_data_layer(inputs)
    for name in list(inputs)[2:]:
        assert_close(net.blobs[f"hard_{name}"].data, inputs[name][selected])


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"prob": np.ones((4, 5))}, r"'prob' must have shape \(4, 3\)"),
        ({"inside": np.ones((3, 12))}, r"'inside' must have shape \(4, 12\)"),
        ({"labels": [0, 3, 0, 0]}, "label 3 is neither"),
        ({"rois": np.full((4, 5), 2)}, "image index 2, but TRAIN.IMS_PER_BATCH is 2"),
    ],
)
def test_data_layer_rejects_invalid_bottoms(replacements, message):
    with pytest.raises(caffe.CaffeError, match=message):
        run_data_layer(make_mining_inputs(4) | replacements)
