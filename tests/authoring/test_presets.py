"""Identifying a preset from weights, and adapting its template to them."""

import re

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.authoring.presets import PRESETS, get_template, identify_backbone
from caffe_lite.proto.weights import LayerWeights, Weights


def make_backbone_weights(backbone):
    """Return all-zero weights of the preset's backbone."""
    graph = PRESETS[backbone].template.write_backbone().build_test_graph()
    graph.infer_shapes()
    layers = [
        LayerWeights(node.layer.name, node.layer.type, [np.zeros(p.shape) for p in node.params])
        for node in graph.nodes
    ]
    return Weights(layers)


@pytest.mark.parametrize("backbone", PRESETS)
def test_identify_backbone_recognizes_each_preset(backbone):
    assert identify_backbone(make_backbone_weights(backbone)) == backbone


def test_identify_backbone_rejects_same_names_with_other_shapes():
    weights = make_backbone_weights("resnet18")
    weights.layers[0].blobs = [np.zeros((4, 3, 1, 1))]
    with pytest.raises(caffe.CaffeError, match="names of resnet18, but 'conv1' has shape"):
        identify_backbone(weights)


def test_identify_backbone_rejects_vgg19():
    weights = make_backbone_weights("vgg16")
    weights.layers.append(LayerWeights("conv3_4", "Convolution", [np.zeros(1)]))
    with pytest.raises(caffe.CaffeError, match="names of vgg16, but also conv3_4"):
        identify_backbone(weights)


@pytest.mark.parametrize("strides", [(2, 1), (1, 2)])
def test_get_template_puts_resnet50_strides_where_weights_had_them(strides):
    weights = Weights([LayerWeights("res3a_branch2a", "Convolution", [], stride=strides[0])])
    text = get_template("resnet50", weights).write_backbone().format_prototxt()
    actual = re.findall(r'name: "res[34]a_branch2[ab]".*?stride: (\d)', text, re.DOTALL)
    assert tuple(map(int, actual)) == strides * 2
