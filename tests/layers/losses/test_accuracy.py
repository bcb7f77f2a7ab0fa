"""Accuracy, compared with its definition and with BVLC Caffe 1.0's handling of ties."""

import numpy as np
import pytest

import caffe_lite as caffe

from support.layer_runs import run_layer
from support.nets import assert_close


@pytest.mark.parametrize(("top_k", "expected"), [(1, [0, 0, 1]), (2, [0, 1, 1])])
def test_accuracy_gives_ties_to_later_class(device, top_k, expected):
    settings = f"accuracy_param {{ top_k: {top_k} }}"
    blobs = run_layer("Accuracy", settings, "y per_class", scores=np.ones((3, 3)), labels=[0, 1, 2])
    assert blobs["per_class"].data.tolist() == expected
    assert_close(blobs["y"].data, np.mean(expected))


@pytest.mark.parametrize(("axis", "top_k"), [(1, 1), (1, 3), (-1, 2), (0, 1)])
def test_accuracy_is_fraction_of_labels_in_top_k(device, axis, top_k):
    rng = np.random.default_rng(0)
    scores = rng.integers(0, 4, (4, 5, 3, 6))
    class_count = scores.shape[axis]
    top_classes = np.moveaxis(scores, axis, -1).argsort(kind="stable")[..., -top_k:]
    labels = rng.integers(0, class_count, top_classes.shape[:-1])
    settings = f"accuracy_param {{ top_k: {top_k} axis: {axis} ignore_label: 1 }}"
    blobs = run_layer("Accuracy", settings, "y per_class", scores=scores, labels=labels)

    is_correct = (top_classes == labels[..., None]).any(-1)
    assert_close(blobs["y"].data, is_correct[labels != 1].mean())
    expected_per_class = [is_correct[labels == label].mean() for label in range(class_count)]
    expected_per_class[1] = 0
    assert_close(blobs["per_class"].data, expected_per_class)


@pytest.mark.parametrize(
    ("scores", "label"), [([np.nan, 0], 0), ([1, 0], -1)], ids=["NaN score", "ignored label"]
)
def test_accuracy_is_zero_without_valid_prediction(device, scores, label):
    settings = "accuracy_param { ignore_label: -1 }"
    assert run_layer("Accuracy", settings, scores=[scores], labels=[label])["y"].data == 0


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ("accuracy_param { top_k: 4 }", [0, 1], "top_k must be from 1 to the 3 classes, not 4"),
        ("", [0, 1, 2], "2 predictions over 3 classes, but 3 labels"),
        ("", [0, -1], "label -1 is neither"),
    ],
)
def test_accuracy_rejects_invalid_top_k_or_labels(settings, labels, message):
    with pytest.raises(caffe.CaffeError, match=message):
        run_layer("Accuracy", settings, scores=np.zeros((2, 3)), labels=labels)
