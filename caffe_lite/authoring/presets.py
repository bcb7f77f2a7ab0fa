"""The backbones that `new` and `finetune` offer, and their identification from weights."""

from dataclasses import dataclass, replace
from functools import partial

from caffe_lite.authoring import backbones
from caffe_lite.authoring.backbones import RESNET18, RESNET34, RESNET50, ResNet
from caffe_lite.authoring.faster_rcnn import ModelTemplate
from caffe_lite.authoring.writer import NetWriter
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.training.weights.layer_names import find_skipped_layers
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.proto.weights import Weights


@dataclass(frozen=True)
class Preset:
    """A backbone's template and training defaults."""

    template: ModelTemplate
    """Its classes and anchors have yet to be fitted to a dataset."""
    weights: str | None
    """The source of the pretrained weights, or None to start from random values."""
    learning_rate: float
    """The base rate for Adam."""


def _create_resnet_preset(name: str, resnet: ResNet, weights: str) -> Preset:
    template = ModelTemplate(
        name=name,
        add_backbone=resnet.add_backbone,
        add_head=backbones.add_small_head,
        rpn_channels=256,
        pooled_size=5,
        new_layer_lr_mult=6,
    )
    return Preset(template, weights, learning_rate=5e-5)


VGG16_TEMPLATE = ModelTemplate(
    name="VGG16",
    add_backbone=backbones.add_vgg16_backbone,
    add_head=backbones.add_vgg16_head,
    rpn_channels=512,
)
TINY_TEMPLATE = ModelTemplate(
    name="tiny",
    add_backbone=backbones.add_tiny_backbone,
    add_head=partial(backbones.add_fc_head, sizes=(128, 128)),
    rpn_channels=64,
    pooled_size=4,
    feat_stride=8,
    default_filler='type: "msra"',
)
DEFAULT_BACKBONE = "resnet18"
PRESETS = {
    "resnet18": _create_resnet_preset("ResNet-18", RESNET18, "hf:timm/resnet18.tv_in1k"),
    "resnet34": _create_resnet_preset("ResNet-34", RESNET34, "hf:timm/resnet34.tv_in1k"),
    "resnet50": _create_resnet_preset("ResNet-50", RESNET50, "hf:timm/resnet50.a1_in1k"),
    "vgg16": Preset(
        replace(VGG16_TEMPLATE, new_layer_lr_mult=10), "hf:timm/vgg16.tv_in1k", learning_rate=2e-5
    ),
    "tiny": Preset(TINY_TEMPLATE, None, learning_rate=1e-3),
}


def get_template(backbone: str, weights: Weights | None) -> ModelTemplate:
    """Return the preset's template, with each stride in the layer where `weights` had it."""
    template = PRESETS[backbone].template
    strides = {layer.name: layer.stride for layer in weights.layers} if weights else {}
    if backbone == "resnet50" and strides.get("res3a_branch2a") == 2:
        he_resnet = replace(RESNET50, strides_in_first_1x1=True)
        return replace(template, add_backbone=he_resnet.add_backbone)
    return template


def identify_backbone(weights: Weights) -> str:
    """Return the name of the deepest preset whose entire backbone is in `weights`.

    Raises:
        CaffeError: No preset's layer names are all present, or that preset differs in a shape or
            skips stored layers.
    """
    stored_names = {layer.name for layer in weights.layers}
    candidates = {}
    for name, preset in PRESETS.items():
        writer = preset.template.write_backbone()
        if stored_names.issuperset(writer.weight_layer_names):
            candidates[name] = writer
    message = f"{weights.origin} holds none of the backbones: {', '.join(PRESETS)}"
    if not candidates:
        raise CaffeError(message)
    backbone = max(candidates, key=lambda name: len(candidates[name].weight_layer_names))
    if difference := _describe_difference(candidates[backbone], weights):
        raise CaffeError(f"{message}. The file has the layer names of {backbone}, but {difference}")
    return backbone


def _describe_difference(writer: NetWriter, weights: Weights) -> str | None:
    """Return the reason why the backbone in `writer` cannot take `weights`, if there is one."""
    graph = writer.build_test_graph()
    graph.infer_shapes()
    stored = {layer.name: layer for layer in weights.layers if layer.blobs}
    for node in analyze_graph(graph).convolutions:
        source = stored.get(node.layer.name)
        expected_shape = node.params[0].shape
        if source and source.blobs[0].shape != expected_shape:
            return f"'{source.name}' has shape {source.blobs[0].shape}, not {expected_shape}"
    if skipped_names := find_skipped_layers(writer.weight_layer_names, weights):
        return f"also {format_list(skipped_names)}"
    return None
