"""The description of a net by `analyze_graph` and `analyze_definition`."""

import dataclasses

import pytest

import caffe_lite as caffe
from caffe_lite.detection.architectures.spec import analyze_definition, analyze_graph
from caffe_lite.detection.recipe import configure
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.runtime.graph import Graph

from support import forks
from support.nets import format_inputs, format_layer, format_python_layer, make_net

PVANET_TRAINING_NET, PVANET_TEST_NET = forks.make_pvanet_nets()


@pytest.fixture
def parse_net(tmp_path):
    def read_definition(text):
        path = tmp_path / "net.prototxt"
        path.write_text(text)
        return NetDefinition.read(path)

    return read_definition


def get_names(nodes):
    return [node.layer.name for node in nodes]


def test_analyze_graph_returns_one_frozen_spec_per_graph():
    graph = make_net(PVANET_TEST_NET, caffe.TEST).graph
    spec = analyze_graph(graph)
    assert analyze_graph(graph) is spec
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.roi_poolers = ()


def test_spec_lists_components_of_training_net(parse_net):
    spec = analyze_definition(parse_net(forks.make_rfcn_nets()[0]), caffe.TRAIN)
    assert spec.architecture.name == "rfcn"
    assert [level.layer.feat_stride for level in spec.anchor_levels] == [8]
    assert [proposals.rois.name for proposals in spec.proposal_layers] == ["proposals"]
    assert [pooler.features.name for pooler in spec.roi_poolers] == ["rfcn_cls", "rfcn_bbox"]
    assert [targets.are_for_anchors for targets in spec.box_targets] == [True, False]
    assert get_names(spec.classifiers) == ["rfcn_cls"]
    assert get_names(spec.regressors) == ["rfcn_bbox"]
    assert spec.class_count == 4
    assert not spec.needs_proposals


def test_spec_describes_outputs_of_test_net(parse_net):
    spec = analyze_definition(parse_net(forks.make_ohem_nets()[1]), caffe.TEST)
    assert [value.name for value in spec.inputs] == ["data", "rois"]
    assert spec.outputs.im_info is None
    assert get_names(spec.output_layers) == ["cls_score", "bbox_pred"]
    assert spec.class_count == 4
    assert spec.needs_proposals


def test_spec_lists_each_anchor_level_with_its_regressor(parse_net):
    second_level = (
        forks.format_convolution("coarse", "coarse_score", 2)
        + forks.format_convolution("coarse", "coarse_deltas", 4)
        + format_python_layer(
            "rpn.anchor_target_layer.AnchorTargetLayer",
            "coarse_score gt_boxes im_info",
            "coarse_labels d e f",
            "{feat_stride: 16, scales: [4], ratios: [1]}",
        )
        + format_layer("SmoothL1Loss", "coarse_deltas d e f", "coarse_loss")
    )
    spec = analyze_definition(parse_net(PVANET_TRAINING_NET + second_level), caffe.TRAIN)
    regressors = {
        level.layer.feat_stride: get_names(spec.find_rpn_regressors_of(level))
        for level in spec.anchor_levels
    }
    assert regressors == {8: ["rpn_deltas"], 16: ["coarse_deltas"]}


def test_spec_of_classifier_raises_only_when_outputs_are_read():
    text = format_inputs(data=(1, 8)) + forks.format_inner_product("data", "fc", 3)
    spec = analyze_graph(make_net(text + format_layer("Softmax", "fc", "prob"), caffe.TEST).graph)
    assert spec.architecture.name == "generic"
    assert spec.heads == ()
    assert spec.class_count is None
    assert not spec.has_roi_softmax
    with pytest.raises(caffe.CaffeError, match="not a detector"):
        _ = spec.outputs


@pytest.mark.usefixtures("custom_module")
def test_classifiers_follow_custom_loss_on_probabilities(parse_net):
    builtin_loss = format_layer("SoftmaxWithLoss", "cls_score labels", "loss")
    settings = 'loss_weight: 1 python_param { module: "custom" layer: "Loss" }'
    custom_loss = format_layer("Softmax", "cls_score", "prob")
    custom_loss += format_layer("Python", "prob labels", "loss", settings)
    text = PVANET_TRAINING_NET.replace(builtin_loss, custom_loss).replace("cls_score", "scores")
    assert "custom" in text
    assert get_names(analyze_definition(parse_net(text), caffe.TRAIN).classifiers) == ["scores"]


def test_configure_and_analyze_definition_share_one_graph(parse_net, monkeypatch):
    graphs = []
    initialize = Graph.__init__

    def record_graph(graph, *arguments, **options):
        graphs.append(graph)
        initialize(graph, *arguments, **options)

    monkeypatch.setattr(Graph, "__init__", record_graph)
    definition = parse_net(PVANET_TRAINING_NET)
    configure(definition, caffe.TRAIN)
    configure(definition, caffe.TRAIN, use_checkout=False)
    assert graphs == [analyze_definition(definition, caffe.TRAIN).graph]


def test_analyze_definition_follows_edit_of_definition(parse_net):
    definition = parse_net(PVANET_TEST_NET)
    assert analyze_definition(definition, caffe.TEST).has_roi_softmax
    del definition.message.layer[-1]
    assert not analyze_definition(definition, caffe.TEST).has_roi_softmax
