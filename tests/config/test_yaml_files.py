"""Reading of YAML config files."""

import pytest
from scipy.io import savemat

import caffe_lite as caffe

CANONICAL_YAML = "TRAIN:\n  SCALES: [400, 500]\n  BG_THRESH_LO: 0.001\n  USE_FLIPPED: False\n"


def read_config(directory, text):
    path = directory / "cfg.yml"
    path.write_bytes(text.encode())
    cfg = caffe.Config()
    cfg.update_from_file(path)
    return cfg


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_YAML,
        "\ufeff" + CANONICAL_YAML.replace("\n", " \r\n"),
        CANONICAL_YAML.replace("  ", "\t").replace(": ", ":\xa0"),
        CANONICAL_YAML.replace("0.001", "1e-3").replace("False", "no") + "TEST:\n# 注释\n",
        CANONICAL_YAML.replace("[400, 500]", "!!python/tuple [400, 500.0]"),
        CANONICAL_YAML.replace("[400, 500]", "(400, 500)").replace("  USE", "TRAIN:\n  USE"),
    ],
    ids=["canonical", "windows", "tabs", "loose scalars", "python tag", "repeated section"],
)
def test_update_from_file_accepts_hand_typed_variants(tmp_path, text):
    assert read_config(tmp_path, text).get_changed_values() == {
        "TRAIN.SCALES": [400, 500],
        "TRAIN.BG_THRESH_LO": 0.001,
        "TRAIN.USE_FLIPPED": False,
    }


def test_update_from_file_accepts_keys_of_forks(tmp_path):
    text = (
        "PIXEL_STDS: [[[57, 57, 58]]]\n"
        "TRAIN: {AGONISTIC: True, BATCH_SIZE: -1, USE_OHEM: True, HAS_RELATIONS: False}\n"
        "TEST: {AGNOSTIC: True, SOFT_NMS: 0, SCALE_MULTIPLE_OF: 32}"
    )
    assert read_config(tmp_path, text).get_changed_values() == {
        "TRAIN.BATCH_SIZE": -1,
        "TRAIN.AGNOSTIC": True,
        "TRAIN.USE_OHEM": True,
        "TEST.SCALE_MULTIPLE_OF": 32,
        "TEST.AGNOSTIC": True,
        "PIXEL_STDS": [[[57, 57, 58]]],
    }


def test_update_from_file_finds_mean_image_in_same_directory(tmp_path):
    savemat(tmp_path / "mean.mat", {"image_mean": [1, 2, 3]})
    assert read_config(tmp_path, "IMAGE_MEANS: mean.mat").PIXEL_MEANS.tolist() == [[[3, 2, 1]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("TRAIN:\n  SCALE: [1]", r"cfg.yml:2: TRAIN.SCALE is not .* 'TRAIN.SCALES'"),
        ("\n\nTEST:\n  NMS: high", "cfg.yml:4: TEST.NMS must be a number, not 'high'"),
        ("TEST:\n  NMS: 0,3", "cfg.yml:2: TEST.NMS must be a number, not '0,3'"),
        ("TRAIN:\n  BATCH_SIZE: 0", "cfg.yml:2: TRAIN.BATCH_SIZE must be above 0"),
        ("TRAIN:\n  BATCH_SIZE: 1.5", "must be an integer"),
        ("PIXEL_MEANS: [1, 2]", "PIXEL_MEANS must be a list of 3 numbers"),
        ("TRAIN:\n  SCALES: [1\nTEST:", "cfg.yml:3: not valid YAML"),
        ("EPS: !!python/object/apply:os.getcwd []", "cfg.yml:1: not valid YAML"),
        ("- 1", "cfg.yml:1: expected lines of KEY: value"),
    ],
)
def test_update_from_file_reports_line_of_error(tmp_path, text, message):
    with pytest.raises(caffe.CaffeError, match=message):
        read_config(tmp_path, text)
