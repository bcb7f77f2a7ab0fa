"""The JSON files that accompany pretrained weights."""

import json

import pytest

import caffe_lite as caffe
from caffe_lite.detection.training.weights.hub_models import read_model_config

from support.backbones import (
    DATA,
    PIXEL_MEANS,
    compute_adapted_features,
    convert_tensors,
    make_narrow_vgg,
    make_narrow_vgg_tensors,
)
from support.nets import assert_close

RGB_MEANS = [0.2, 0.4, 0.6]
RGB_STDS = [0.5, 0.25, 1]


@pytest.mark.parametrize(
    ("file_stem", "values"),
    [
        ("config", {"pretrained_cfg": {"mean": RGB_MEANS, "std": RGB_STDS}}),
        ("config", {"mean": RGB_MEANS, "std": RGB_STDS}),
        ("preprocessor_config", {"image_mean": RGB_MEANS, "image_std": RGB_STDS}),
        (
            "preprocessor_config",
            {"do_rescale": False, "image_mean": [51, 102, 153], "image_std": [127.5, 63.75, 255]},
        ),
    ],
)
def test_converted_weights_use_mean_and_std_of_model(tmp_path, file_stem, values):
    weights = convert_tensors(tmp_path, make_narrow_vgg_tensors(0), **{file_stem: values})
    features = compute_adapted_features(make_narrow_vgg("conv1_1"), weights)
    rgb_window = (DATA[0, :, :3, :3].transpose(1, 2, 0) + PIXEL_MEANS)[..., ::-1]
    assert_close(features[0, 0, 1, 1], 1 + ((rgb_window / 255 - RGB_MEANS) / RGB_STDS).sum())


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"pretrained_cfg": {"std": [0, 1, 1]}}, "std must be 1 or 3 positive numbers"),
        ({"pretrained_cfg": {"mean": [1, 2]}}, "mean must be 1 or 3 numbers"),
        ({"architecture": "resnetblur50"}, "anti-aliased"),
        ({"model_type": "resnet", "hidden_act": "gelu"}, "hidden_act gelu"),
    ],
)
def test_read_model_config_rejects_unsupported_config(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(caffe.CaffeError, match=message):
        read_model_config(str(tmp_path / "model.safetensors"))
