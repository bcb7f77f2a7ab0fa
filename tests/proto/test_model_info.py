import json
import math

import pytest

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.limits import MAX_NESTING_DEPTH
from caffe_lite.proto.model_info import INFO_VERSION, ModelInfo


def parse_record(**values):
    return ModelInfo.from_json(json.dumps(values), "model")


def make_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


def test_from_json_gives_defaults_for_empty_text():
    assert ModelInfo.from_json("", "model") == ModelInfo()


def test_from_json_accepts_integers_infinity_and_undecodable_file_names():
    info = ModelInfo(["caf\udce9"], "normalized", [0, 0, 0, 0], [1, 1, 1, math.inf])
    assert ModelInfo.from_json(info.to_json(), "model") == info


def test_from_json_rejects_later_version():
    with pytest.raises(CaffeError, match="model: written by a newer caffe_lite"):
        parse_record(version=INFO_VERSION + 1, later_key=1)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"classes": ["cat", 7]}, r"classes\[1\]"),
        ({"classes": ["\ud800"]}, "surrogates"),
        ({"box_form": "scaled"}, "box_form"),
        ({"box_from": "folded"}, "unknown key 'box_from'"),
        ({"box_means": [0] * 4}, "4 means and 0 stds"),
        ({"rpn_means": [10**400] * 4}, "rpn_means"),
        ({"settings": {"EPS": make_nested_list(MAX_NESTING_DEPTH)}}, "nested more than"),
        ({"version": "4"}, ""),
    ],
)
def test_from_json_rejects_damaged_record(values, message):
    with pytest.raises(CaffeError, match=f"model: the record .* is damaged: .*{message}"):
        parse_record(**values)


@pytest.mark.parametrize("text", ["[]", "{", "[" * 100_000], ids=["array", "truncated", "deep"])
def test_from_json_rejects_text_that_is_no_json_object(text):
    with pytest.raises(CaffeError, match="is damaged"):
        ModelInfo.from_json(text, "model")


def test_from_json_drops_exp_dir_outside_output_directory():
    info = parse_record(settings={"EXP_DIR": "../elsewhere", "TEST.NMS": 0.4})
    assert info.settings == {"TEST.NMS": 0.4}
