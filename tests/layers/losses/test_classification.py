"""The classification losses, compared with their definitions and with BVLC Caffe 1.0's values."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

import caffe_lite as caffe

from support.layer_runs import assert_layer_rejected, run_layer
from support.nets import assert_close


@pytest.mark.parametrize("weight_sum", [0, 0.3, 7])
@pytest.mark.parametrize(
    ("logit_shape", "label_shape"),
    [((2, 3, 4, 5), (2, 2, 2, 5)), ((6, 3), (6, 1, 1, 1)), ((6, 3), (6,))],
)
def test_softmax_loss_with_label_weights_is_weighted_mean(
    device, logit_shape, label_shape, weight_sum
):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(logit_shape)
    labels = rng.integers(0, 3, (logit_shape[0], 1, *logit_shape[2:]))
    weights = rng.random(labels.shape)
    weights.flat[0] = 0
    labels.flat[0] = 99  # A label of weight 0 need not be a class.
    weights *= weight_sum / weights.sum()
    blobs = run_layer(
        "SoftmaxWithLoss",
        logits=logits,
        labels=labels.reshape(label_shape),
        weights=weights.reshape(label_shape),
    )
    one_hot = labels == np.arange(3).reshape(3, *[1] * len(logit_shape[2:]))
    divisor = weight_sum or 1
    assert_close(blobs["y"].data, -(weights * one_hot * log_softmax(logits, 1)).sum() / divisor)
    assert_close(blobs["logits"].diff, weights * (softmax(logits, 1) - one_hot) / divisor)


@pytest.mark.parametrize(("normalization", "divisor"), [("", 2.5), ("normalize: false", 3)])
def test_softmax_loss_excludes_weight_of_ignored_label(device, normalization, divisor):
    blobs = run_layer(
        "SoftmaxWithLoss",
        f"loss_param {{ ignore_label: -1 {normalization} }}",
        logits=np.zeros((3, 2)),
        labels=[0, -1, 1],
        weights=[2, 9, 0.5],
    )
    assert_close(blobs["y"].data, 2.5 * np.log(2) / divisor)


@pytest.mark.parametrize(
    ("labels", "weights", "message"),
    [([0, 1], [1, 1, 1], "2 labels, but 3 label weights"), ([7, 5], [0, 1], "label 5 is neither")],
)
def test_softmax_loss_rejects_invalid_weighted_labels(labels, weights, message):
    with pytest.raises(caffe.CaffeError, match=message):
        run_layer("SoftmaxWithLoss", logits=np.zeros((2, 3)), labels=labels, weights=weights)


@pytest.mark.parametrize(
    ("normalization", "expected"),
    [
        ("", 102.14464),
        ("normalize: true", 40.857857),
        ("normalize: false", 102.14464),
        ("normalization: FULL", 34.048214),
        ("normalization: VALID", 40.857857),
        ("normalization: NONE", 204.28928),
    ],
)
def test_sigmoid_loss_matches_caffe_for_each_normalization(device, normalization, expected):
    blobs = run_layer(
        "SigmoidCrossEntropyLoss",
        f"loss_param {{ ignore_label: -1 {normalization} }}",
        logits=[[-2, 0.5, 100], [-100, 3, 1]],
        labels=[[1, 0.25, 0], [1, -1, 0]],
    )
    assert_close(blobs["y"].data, expected)


def test_sigmoid_loss_pairs_different_shapes_in_nchw_order(device):
    rng = np.random.default_rng(0)
    logits = 50 * rng.standard_normal((1, 3, 4, 5))
    labels = rng.integers(-1, 2, logits.shape)
    blobs = run_layer(
        "SigmoidCrossEntropyLoss",
        "loss_param { ignore_label: -1 normalize: true }",
        logits=logits,
        labels=labels.reshape(1, 1, 12, 5),
    )
    is_counted = labels >= 0
    assert_close(blobs["y"].data, (np.logaddexp(0, logits) - logits * labels)[is_counted].mean())
    assert_close(blobs["logits"].diff, is_counted * (expit(logits) - labels) / is_counted.sum())


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "each of the 6 scores needs a label, but there are 2"),
        ([0, 1, 0, 1, -1, 0], "label -1 is neither from 0 to 1"),
    ],
)
def test_sigmoid_loss_rejects_invalid_labels(labels, message):
    with pytest.raises(caffe.CaffeError, match=message):
        run_layer("SigmoidCrossEntropyLoss", logits=np.zeros((2, 3)), labels=labels)


@pytest.mark.parametrize(("normalizer", "divisor"), [(2.5, 2.5), (0.25, 1)])
@pytest.mark.parametrize("layer_type", ["SoftmaxWithLoss", "SigmoidCrossEntropyLoss"])
def test_pre_fixed_normalization_divides_by_at_least_one(device, layer_type, normalizer, divisor):
    logits = np.random.default_rng(0).standard_normal((3, 2))
    labels = [0, 1, 1] if layer_type == "SoftmaxWithLoss" else logits > 0.2
    settings = f"loss_param {{ normalization: PRE_FIXED pre_fixed_normalizer: {normalizer} }}"
    normalized = run_layer(layer_type, settings, logits=logits, labels=labels)
    summed = run_layer(
        layer_type, "loss_param { normalization: NONE }", logits=logits, labels=labels
    )
    assert_close(normalized["y"].data, summed["y"].data / divisor)
    assert_close(normalized["logits"].diff, summed["logits"].diff / divisor)


def test_hinge_loss_rejects_several_labels_per_row():
    assert_layer_rejected("HingeLoss", "", "one label for each row", bottom_count=2)


def test_infogain_loss_rejects_missing_matrix_file():
    settings = "infogain_loss_param { source: 'absent' }"
    assert_layer_rejected("InfogainLoss", settings, "absent", bottom_count=2)
