"""Converted ImageNet weights, against the models that they came from."""

import json
import re

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import save_file
from scipy.signal import correlate

import caffe_lite as caffe
from caffe_lite.authoring.backbones import RESNET18, RESNET50
from caffe_lite.authoring.writer import NetWriter
from caffe_lite.detection.training.weights.pretrained import read_pretrained

from support.backbones import (
    compute_adapted_features,
    compute_features,
    convert_tensors,
    make_narrow_resnet,
    make_narrow_resnet_tensors,
    make_narrow_vgg_tensors,
)
from support.nets import assert_close, format_inputs, format_layer, make_net
from support.paths import REPOSITORY_ROOT
from support.resnets import make_resnet_tensors, make_rgb_image

RGB_MEANS = np.array([0.485, 0.456, 0.406])
RGB_STDS = np.array([0.229, 0.224, 0.225])
IMAGENET_BGR_MEANS = 255 * RGB_MEANS[::-1]
"""With these means, even the zero padding equals that of the source model."""
OTHER_BGR_MEANS = np.array([10.0, 200.0, 90.0])
CACHED_VGG16 = try_to_load_from_cache("timm/vgg16.tv_in1k", "model.safetensors")


def convert_to_caffe_input(rgb_image, bgr_means):
    return (rgb_image[..., ::-1] - bgr_means).transpose(2, 0, 1)[None]


def read_stored_features(file_name):
    return json.loads((REPOSITORY_ROOT / "tests" / "stored" / file_name).read_text())


def rename_to_transformers(name):
    name = re.sub(r"^(conv|bn)1", r"embedder.embedder.\1", name)
    name = re.sub(r"^layer(\d)", lambda match: f"encoder.stages.{int(match[1]) - 1}.layers", name)
    name = re.sub(r"(conv|bn)(\d)", lambda match: f"layer.{int(match[2]) - 1}.{match[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    return "resnet." + name.replace(".conv", ".convolution").replace(".bn", ".normalization")


@pytest.mark.parametrize(
    ("fc_module", "fc_shape"), [("pre_logits.fc1", (7, 6, 2, 2)), ("classifier.0", (7, 24))]
)
def test_read_pretrained_reproduces_outputs_of_narrow_vgg(tmp_path, fc_module, fc_shape):
    rng = np.random.default_rng(0)
    shapes = {"features.0": (4, 3, 3, 3), "features.2": (5, 4, 3, 3), "features.5": (6, 5, 3, 3)}
    tensors = {}
    for module, shape in (shapes | {fc_module: fc_shape}).items():
        tensors[f"{module}.weight"] = rng.standard_normal(shape, np.float32)
        tensors[f"{module}.bias"] = rng.standard_normal(shape[0], np.float32)
    save_file(tensors, tmp_path / "vgg.safetensors")

    rgb_image = rng.integers(0, 256, (8, 8, 3))
    features = ((rgb_image / 255 - RGB_MEANS) / RGB_STDS).transpose(2, 0, 1)
    text = format_inputs(data=(1, 3, 8, 8))
    bottom = "data"
    for module, name in zip(shapes, ("conv1_1", "conv1_2", "conv2_1")):
        maps = [correlate(features, kernel, "valid") for kernel in tensors[f"{module}.weight"]]
        features = np.concatenate(maps) + tensors[f"{module}.bias"][:, None, None]
        settings = f"convolution_param {{ num_output: {len(features)} kernel_size: 3 }}"
        text += format_layer("Convolution", bottom, name, settings)
        bottom = name
    fc_weight = tensors[f"{fc_module}.weight"].reshape(7, -1)
    expected = fc_weight @ features.ravel() + tensors[f"{fc_module}.bias"]
    text += format_layer("InnerProduct", bottom, "fc6", "inner_product_param { num_output: 7 }")

    net = make_net(text)
    net.copy_from(read_pretrained(tmp_path / "vgg.safetensors", OTHER_BGR_MEANS))
    outputs = net.forward(data=convert_to_caffe_input(rgb_image, OTHER_BGR_MEANS))
    assert_close(outputs["fc6"][0], expected)


@pytest.mark.parametrize(("name", "resnet"), [("RESNET18", RESNET18), ("RESNET50", RESNET50)])
def test_read_pretrained_reproduces_timm_features_of_resnet(tmp_path, name, resnet):
    save_file(make_resnet_tensors(resnet.depths, resnet.bottleneck), tmp_path / "net.safetensors")
    writer = NetWriter(name, is_training=False)
    writer.add_inputs(data=(1, 3, 97, 97))
    resnet.add_backbone(writer)
    resnet.add_head(writer)
    net = make_net(writer.format_prototxt(), caffe.TEST)

    def run_with_means(bgr_means, **options):
        copied_names = net.copy_from(read_pretrained(tmp_path / "net.safetensors", bgr_means))
        assert sorted(copied_names) == sorted(net.params)
        return net.forward(data=convert_to_caffe_input(make_rgb_image(), bgr_means), **options)

    outputs = run_with_means(IMAGENET_BGR_MEANS, blobs=["conv1"])
    expected_features = read_stored_features("timm_resnet_features.json")[name]
    assert_close(outputs["pool5"].ravel()[::16], expected_features, 2e-4)
    # Other means change only the border, where the zero padding differs.
    expected_interior = outputs["conv1"][..., 2:-2, 2:-2].copy()
    outputs = run_with_means(OTHER_BGR_MEANS, end="conv1_relu")
    assert_close(outputs["conv1"][..., 2:-2, 2:-2], expected_interior)


@pytest.mark.skipif(
    not isinstance(CACHED_VGG16, str), reason="timm/vgg16.tv_in1k is not downloaded"
)
def test_read_pretrained_reproduces_timm_features_of_real_vgg16():
    prototxt = REPOSITORY_ROOT / "models/pascal_voc/VGG16/faster_rcnn_end2end/test.prototxt"
    net = caffe.Net(prototxt, caffe.TEST)
    net.copy_from(read_pretrained(CACHED_VGG16, IMAGENET_BGR_MEANS))
    data = convert_to_caffe_input(make_rgb_image(224), IMAGENET_BGR_MEANS)
    features = net.forward(data=data, end="relu5_3")["conv5_3"]
    net.blobs["pool5"].data[...] = features.reshape(1, 512, 7, 2, 7, 2).max((3, 5))
    fc7 = net.forward(start="fc6", end="relu7")["fc7"]
    expected = read_stored_features("timm_vgg16_features.json")["every 32nd value of fc7"]
    assert_close(fc7[0, ::32], expected, 2e-4)


def test_read_pretrained_numbers_stages_3_and_4_of_resnet101(tmp_path):
    weights = convert_tensors(tmp_path, make_narrow_resnet_tensors((3, 4, 23, 3)))
    blocks = {layer.name.split("_")[0] for layer in weights.layers if layer.name.startswith("res")}
    expected = ["2a", "2b", "2c", "3a", "3b1", "3b2", "3b3", "4a", "5a", "5b", "5c"]
    expected += [f"4b{index}" for index in range(1, 23)]
    assert blocks == {f"res{block}" for block in expected}


def test_read_pretrained_converts_transformers_resnet_with_its_stride_position(tmp_path):
    tensors = make_narrow_resnet_tensors()
    reference_net = make_narrow_resnet(strided_branch="a")
    reference_net.copy_from(convert_tensors(tmp_path, tensors))
    renamed_tensors = {rename_to_transformers(name): tensor for name, tensor in tensors.items()}
    weights = convert_tensors(tmp_path, renamed_tensors, config={"downsample_in_bottleneck": True})
    actual = compute_adapted_features(make_narrow_resnet(strided_branch="a"), weights)
    assert_close(actual, compute_features(reference_net))


def test_read_pretrained_rejects_other_architecture(tmp_path):
    with pytest.raises(caffe.CaffeError, match="Only VGG without"):
        convert_tensors(tmp_path, {"conv1.weight": np.zeros((8, 3, 7, 7), np.float32)})


def test_read_pretrained_rejects_truncated_file(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(make_narrow_vgg_tensors(0), path)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(caffe.CaffeError, match=r"model.safetensors: truncated"):
        read_pretrained(path, np.zeros(3))
