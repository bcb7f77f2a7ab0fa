"""The `Config` class and the process-wide `cfg`."""

import pytest

import caffe_lite as caffe


def test_cfg_from_list_converts_text_to_setting_types():
    caffe.cfg_from_list(["TRAIN.SCALES", "(300,)", "EXP_DIR", "007", "PIXEL_MEANS", "[[[1,2,3]]]"])
    assert caffe.cfg.TRAIN.SCALES == (300,)
    assert caffe.cfg["TRAIN"]["SCALES"] == (300,)
    assert caffe.cfg.EXP_DIR == "007"
    assert caffe.cfg.PIXEL_MEANS.tolist() == [[[1, 2, 3]]]


def test_cfg_from_list_changes_nothing_if_a_key_is_unknown():
    with pytest.raises(caffe.CaffeError, match="NOPE"):
        caffe.cfg_from_list(["RNG_SEED", "9", "NOPE", "1"])
    assert caffe.cfg.RNG_SEED == 3


def test_update_suggests_key_for_matlab_setting_name():
    with pytest.raises(caffe.CaffeError, match=r"use TRAIN\.RPN_BG_WEIGHT"):
        caffe.Config().update_from_list(["bg_weight", 2])


def test_attribute_assignment_rejects_unknown_key():
    with pytest.raises(AttributeError, match="SCALES"):
        caffe.cfg.TRAIN.SCALE = (1,)


def test_get_assigned_values_includes_key_that_was_set_to_its_default():
    cfg = caffe.Config()
    cfg.update({"TEST.NMS": 0.3})
    cfg.RNG_SEED = 4
    assert cfg.get_assigned_values() == {"TEST.NMS": 0.3, "RNG_SEED": 4}
    assert cfg.get_changed_values() == {"RNG_SEED": 4}


def test_compute_fingerprint_changes_with_in_place_edit():
    cfg = caffe.Config()
    cfg.TRAIN.BBOX_INSIDE_WEIGHTS = [1, 1, 1, 1]
    fingerprint = cfg.compute_fingerprint()
    assert cfg.compute_fingerprint() == fingerprint
    cfg.TRAIN.BBOX_INSIDE_WEIGHTS[0] = 0
    assert cfg.compute_fingerprint() != fingerprint
