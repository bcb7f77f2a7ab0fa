"""Pretrained backbones in nets that name, merge or stride their layers in another way."""

from dataclasses import replace

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.training.weights.backbone import adapt_backbone
from caffe_lite.proto.weights import read_weights

from support.backbones import (
    NORM_PARAMETERS,
    WIDTH,
    compute_adapted_features,
    compute_features,
    convert_tensors,
    make_narrow_resnet,
    make_narrow_resnet_tensors,
    make_narrow_vgg,
    make_narrow_vgg_tensors,
)
from support.detectors import create_tiny_trainer, format_voc_object, write_voc
from support.nets import assert_close


@pytest.fixture
def resnet_weights(tmp_path):
    return convert_tensors(tmp_path, make_narrow_resnet_tensors())


@pytest.fixture
def vgg_weights(tmp_path):
    """The layers conv1_1, conv1_2 and conv2_1."""
    return convert_tensors(tmp_path, make_narrow_vgg_tensors(0, 2, 5))


@pytest.mark.parametrize(
    "form",
    [
        {"bias": True},
        {"numbered": True},
        {"norm_prefixes": ["scale"]},
        {"norm_prefixes": ["scale"], "bias": True},
        {"norm_prefixes": [], "bias": True},
        {"norm_prefixes": ["norm", "scale_shift"]},
        {"eps": 0.1},
    ],
    ids=str,
)
def test_adapt_backbone_keeps_features_in_another_form_of_resnet(resnet_weights, form):
    reference_net = make_narrow_resnet()
    reference_net.copy_from(resnet_weights)
    actual = compute_adapted_features(make_narrow_resnet(**form), resnet_weights)
    assert_close(actual, compute_features(reference_net))


@pytest.mark.parametrize("norm_prefixes", [["bn", "scale"], ["scale"]], ids=" ".join)
def test_adapt_backbone_keeps_features_of_caffemodel_with_biases(
    resnet_weights, tmp_path, norm_prefixes
):
    source_net = make_narrow_resnet(bias=True, numbered=True)
    compute_adapted_features(source_net, resnet_weights)
    source_net.params["conv1"][1].data[...] = 0.5
    for blob in source_net.params["bn_conv1"]:  # Caffe stores the statistics times a factor.
        blob.data[...] *= 900
    source_net.save(tmp_path / "source.caffemodel")
    net = make_narrow_resnet(norm_prefixes=norm_prefixes)
    actual = compute_adapted_features(net, read_weights(tmp_path / "source.caffemodel"))
    assert_close(actual, compute_features(source_net))


def test_adapt_backbone_rejects_swapped_strides_unless_allowed(resnet_weights):
    net = make_narrow_resnet(strided_branch="a")
    with pytest.raises(caffe.CaffeError, match="'res4a_branch2b' needs stride: 2"):
        adapt_backbone(net.graph, resnet_weights, reinit=True)
    net.cfg.TRAIN.ALLOW_STRIDE_MISMATCH = True
    assert compute_adapted_features(net, resnet_weights).shape == (1, WIDTH, 3, 3)


@pytest.mark.parametrize("origin", ["model.safetensors", "model.caffemodel"])
@pytest.mark.parametrize(
    ("depths", "message"),
    [((1, 4, 2), "missing: res3d_branch2a"), ((1, 2, 2), "no layers for res3c_branch2a")],
)
def test_adapt_backbone_rejects_resnet_of_another_depth_without_reinit(
    resnet_weights, depths, message, origin
):
    weights = replace(resnet_weights, origin=origin)
    net = make_narrow_resnet(depths)
    with pytest.raises(caffe.CaffeError, match=message):
        adapt_backbone(net.graph, weights, reinit=False)
    assert "res4b_branch2c" in net.copy_from(adapt_backbone(net.graph, weights, reinit=True))


def test_adapt_backbone_accepts_truncated_resnet(resnet_weights):
    features = compute_adapted_features(make_narrow_resnet((1, 2)), resnet_weights)
    assert features.shape == (1, WIDTH, 5, 5)


@pytest.mark.parametrize(
    ("layer_names", "message"),
    [
        (["conv1_1", "conv1_2", "conv1_3", "conv2_1"], "missing: conv1_3"),
        (["conv1_1", "conv2_1"], "no layers for conv1_2"),
        (["conv1_1", "second", "third"], "missing: second, third"),
    ],
)
def test_adapt_backbone_rejects_partly_loaded_vgg(vgg_weights, layer_names, message):
    with pytest.raises(caffe.CaffeError, match=message):
        adapt_backbone(make_narrow_vgg(*layer_names).graph, vgg_weights, reinit=False)


def test_adapt_backbone_accepts_renamed_layer_for_caffemodel(vgg_weights):
    weights = replace(vgg_weights, origin="vgg.caffemodel")
    net = make_narrow_vgg("first", "conv1_2", "conv2_1")
    assert net.copy_from(adapt_backbone(net.graph, weights, reinit=False)) == ["conv1_2", "conv2_1"]


def test_trainer_gives_zero_bias_to_conv1_from_resnet_without_one(tmp_path):
    tensors = {"conv1.weight": np.ones((16, 3, 3, 3), np.float32)}
    tensors |= {f"bn1.{name}": np.ones(16, np.float32) for name in NORM_PARAMETERS}
    tensors |= {f"layer1.0.{name}": tensor for name, tensor in tensors.items()}
    data = write_voc(tmp_path / "data", {"a": format_voc_object("part", (10, 10, 30, 30))})
    trainer = create_tiny_trainer(
        data, tmp_path / "run", weights=convert_tensors(tmp_path, tensors)
    )
    filters, bias = (blob.data for blob in trainer.solver.net.params["conv1"])
    assert_close(filters[0, :, 0, 0], 1 / 255 / np.array([0.225, 0.224, 0.229]))
    assert not bias.any()
