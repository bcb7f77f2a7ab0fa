"""Conversion and validation of settings' values."""

import re

import numpy as np
import pytest
from scipy.io import savemat

import caffe_lite as caffe


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("TEST.MAX_SIZE", "1e3", 1000),
        ("TEST.NMS", ".5", 0.5),
        ("TEST.SVM", "Yes", True),
        ("TEST.SCALES", np.array([300.0, 400.0]), [300, 400]),
        ("TRAIN.BATCH_SIZE", -1, -1),
        ("PIXEL_STDS", "1 2 3", [[[1, 2, 3]]]),
    ],
)
def test_update_converts_value_to_declared_type(key, value, expected):
    cfg = caffe.Config()
    cfg.update({key: value})
    assert cfg.to_flat_dict()[key] == expected


@pytest.mark.parametrize(
    ("key", "value", "requirement"),
    [
        ("TEST.NMS", "nan", "a number"),
        ("TEST.NMS", 1.5, "between 0 and 1"),
        ("TEST.SVM", 2, "True or False"),
        ("TEST.SCALES", [], "a list of integers"),
        ("TEST.SCALES", [600, 0.5], "a list of integers"),
        ("TEST.SCALES", [600, 0], "above 0"),
        ("TEST.SOFT_NMS", 3, "0, 1 (linear) or 2 (Gaussian)"),
        ("TEST.BBOX_VOTE", "1", "False (caffe_lite has no box voting)"),
        ("TEST.HAS_RELATIONS", "True", "False (caffe_lite has no relations between objects)"),
        ("TRAIN.BATCH_SIZE", 0, "above 0, or -1 for all"),
        ("TRAIN.RPN_POSITIVE_WEIGHT", 0, "negative, or strictly between 0 and 1"),
        ("TRAIN.BBOX_NORMALIZE_STDS", [1, 1, 1], "a list of 4 numbers"),
    ],
)
def test_update_states_requirement_for_invalid_value(key, value, requirement):
    with pytest.raises(caffe.CaffeError, match=re.escape(f"{key} must be {requirement}, not ")):
        caffe.Config().update({key: value})


@pytest.mark.parametrize("value", ["1 2", "gray", "one_channel.mat", "two_variables.mat"])
def test_update_rejects_invalid_image_means(tmp_path, monkeypatch, value):
    monkeypatch.chdir(tmp_path)
    savemat("one_channel.mat", {"image_mean": np.ones((4, 4))})
    savemat("two_variables.mat", {"a": 1, "b": 2})
    with pytest.raises(caffe.CaffeError, match="IMAGE_MEANS must be a number, three in RGB order"):
        caffe.Config().update_from_list(["IMAGE_MEANS", value])
