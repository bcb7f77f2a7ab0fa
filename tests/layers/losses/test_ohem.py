"""R-FCN's losses with an output for each RoI, compared with their definitions."""

import numpy as np
import pytest
from scipy.special import huber, log_softmax, softmax

from support.layer_runs import assert_layer_rejected, run_forward
from support.nets import assert_close, format_layer


@pytest.mark.parametrize(
    ("logit_shape", "label_shape", "loss_shape"),
    [
        ((4, 3), (4,), (4, 1, 1, 1)),
        ((4, 3, 1, 1), (4,), (4, 1, 1, 1)),
        ((2, 3, 2, 2), (2, 2, 1, 2), (2, 2, 1, 2)),
    ],
)
def test_softmax_loss_outputs_and_backpropagates_each_label_loss(
    device, logit_shape, label_shape, loss_shape
):
    rng = np.random.default_rng(0)
    logits = rng.standard_normal(logit_shape)
    labels = rng.integers(0, 3, (logit_shape[0], 1, *logit_shape[2:]))
    labels.flat[1] = -1
    text = format_layer(
        "SoftmaxWithLossOHEM", "logits labels", "y prob losses", "loss_param { ignore_label: -1 }"
    )
    net = run_forward(text, logits=logits, labels=labels.reshape(label_shape))

    one_hot = labels == np.arange(3).reshape(3, *[1] * len(logit_shape[2:]))
    losses = -(log_softmax(logits, 1) * one_hot).sum(1)
    valid_count = (labels >= 0).sum()
    assert_close(net.blobs["y"].data, losses.sum() / valid_count)
    assert_close(net.blobs["prob"].data, softmax(logits, 1))
    assert_close(net.blobs["losses"].data, losses.reshape(loss_shape))

    loss_diffs = rng.standard_normal(labels.shape)
    net.blobs["losses"].diff[...] = loss_diffs.reshape(loss_shape)
    gradients = (softmax(logits, 1) - one_hot) * (labels >= 0)
    assert_close(net.backward()["logits"], gradients * (1 / valid_count + loss_diffs))


@pytest.mark.parametrize(
    ("shape", "target_shape", "normalization", "divisor"),
    [
        ((6, 8, 1, 1), (6, 8), "normalization: PRE_FIXED pre_fixed_normalizer: 2.5", 2.5),
        ((6, 8), (6, 8, 1, 1), "normalization: NONE", 1),
        ((2, 4, 3, 5), (2, 4, 3, 5), "", 30),
        ((2, 4, 3, 5), (2, 4, 3, 5), "normalization: FULL", 30),
        ((2, 4, 3, 1), (2, 4, 3), "normalize: false", 2),
    ],
)
def test_smooth_l1_outputs_and_backpropagates_each_position_loss(
    device, shape, target_shape, normalization, divisor
):
    predictions, targets, weights, noise = np.random.default_rng(0).standard_normal((4, *shape))
    settings = f"loss_param {{ {normalization} }}"
    net = run_forward(
        format_layer("SmoothL1LossOHEM", "predictions targets weights", "y losses", settings),
        predictions=predictions,
        targets=targets.reshape(target_shape),
        weights=weights.reshape(target_shape),
    )

    errors = weights * (predictions - targets)
    loss_shape = (shape[0], 1, *(shape[2:] or (1, 1)))
    assert_close(net.blobs["y"].data, huber(1, errors).sum() / divisor)
    assert_close(net.blobs["losses"].data, huber(1, errors).sum(1).reshape(loss_shape))

    loss_diffs = noise[:, :1]
    net.blobs["losses"].diff[...] = loss_diffs.reshape(loss_shape)
    diffs = net.backward()
    expected = weights * np.clip(errors, -1, 1) * (1 / divisor + loss_diffs)
    assert_close(diffs["predictions"], expected)
    assert_close(diffs["targets"], -expected.reshape(target_shape))


@pytest.mark.parametrize(
    ("layer_type", "settings", "message"),
    [
        ("SmoothL1LossOHEM", "loss_param { ignore_label: 1 }", "has no labels"),
        ("SmoothL1LossOHEM", "smooth_l1_loss_param { sigma: 3 }", "does not read"),
        ("SoftmaxWithLossOHEM", "loss_param { pre_fixed_normalizer: nan }", "must be finite"),
    ],
)
def test_ohem_loss_rejects_unsupported_settings(layer_type, settings, message):
    assert_layer_rejected(layer_type, settings, message, bottom_count=2)
