"""The prototxts of a Faster R-CNN and of its two halves, with py-faster-rcnn's layer names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from caffe_lite.authoring.writer import NetWriter, format_block, format_shape_block
from caffe_lite.backends.device import Shape

INPUT_SHAPE = (1, 3, 224, 224)
"""The shape that a net declares for `data`. Detectors reshape it for each image."""

_CARRIED_WEIGHTS_COMMENT = "Frozen and unused: these only carry their weights to the next stage."
_BOX_TARGETS = ("bbox_targets", "bbox_inside_weights", "bbox_outside_weights")
_RPN_BOX_TARGETS = tuple(f"rpn_{name}" for name in _BOX_TARGETS)
_LOSS_WEIGHT = "loss_weight: 1"


class RpnNames(NamedTuple):
    """The names of an RPN's layers."""

    convolution: str = "rpn_conv/3x3"
    top: str = "rpn/output"
    """The top of that convolution."""
    relu: str = "rpn_relu/3x3"
    output_prefix: str = "rpn"
    """The prefix of `_cls_score` and `_bbox_pred`."""


@dataclass(frozen=True, kw_only=True)
class ModelTemplate:
    """The parts and options from which each net of a detector is generated."""

    name: str
    add_backbone: Callable[[NetWriter], None]
    add_head: Callable[[NetWriter], None]
    """Adds the layers from the pooled RoIs to the features that are classified."""
    rpn_channels: int
    class_count: int = 21
    """Includes the background."""
    feat_stride: int = 16
    anchor_scales: tuple[float, ...] = ()
    """Empty selects py-faster-rcnn's three, as it does for the ratios."""
    anchor_ratios: tuple[float, ...] = ()
    allowed_border: int = 0
    logistic_rpn: bool = False
    """Whether the RPN has one sigmoid score per anchor, rather than a softmax over two."""
    exact_gradient: bool = False
    """Whether the proposal layer backpropagates from the RoIs to the RPN."""
    pooling: str = "ROIPooling"
    pooled_size: int = 7
    default_filler: str | None = None
    new_layer_lr_mult: int = 1
    """This and `default_filler` are arguments of `NetWriter`."""

    # py-faster-rcnn's models differ in these details.
    rpn_names: RpnNames = RpnNames()  # noqa: RUF009 (a tuple is immutable)
    pooling_name: str = "roi_pool5"
    pooling_top: str = "pool5"
    class_loss_top: str = "loss_cls"
    box_loss_top: str = "loss_bbox"
    class_loss_fields: tuple[str, ...] = ()

    @property
    def anchor_count(self) -> int:
        """The number of anchors per feature map cell."""
        return (len(self.anchor_scales) or 3) * (len(self.anchor_ratios) or 3)

    def create_writer(self, is_training: bool) -> NetWriter:
        """Return a writer of an empty net."""
        return NetWriter(
            self.name,
            is_training=is_training,
            default_filler=self.default_filler,
            new_layer_lr_mult=self.new_layer_lr_mult,
        )

    def write_backbone(self) -> NetWriter:
        """Return a writer of a test net that holds only the input `data` and the backbone."""
        writer = self.create_writer(is_training=False)
        writer.add_inputs(data=INPUT_SHAPE)
        self.add_backbone(writer)
        return writer

    def infer_feature_shape(self) -> Shape:
        """Return the shape of the backbone's top for an input of INPUT_SHAPE."""
        writer = self.write_backbone()
        graph = writer.build_test_graph()
        return graph.infer_shapes()[graph.latest_values[writer.last_top]]


def generate_faster_rcnn(template: ModelTemplate, is_training: bool) -> str:
    """Return the prototxt of the end-to-end net."""
    writer = template.create_writer(is_training)
    features = _add_backbone_and_rpn(writer, template)
    _add_proposal_layer(writer, template, tops=["rpn_rois" if is_training else "rois"])
    if is_training:
        writer.add_python_layer(
            "roi-data",
            "rpn.proposal_target_layer.ProposalTargetLayer",
            {"num_classes": template.class_count},
            bottoms=["rpn_rois", "gt_boxes"],
            tops=["rois", "labels", *_BOX_TARGETS],
        )
    add_roi_head(writer, template, features)
    return writer.format_prototxt()


def generate_rpn(
    template: ModelTemplate, is_training: bool, *, freeze_backbone: bool = False
) -> str:
    """Return the prototxt of the RPN alone. The training net also holds the head's weights."""
    writer = template.create_writer(is_training)
    _add_backbone_and_rpn(writer, template, freeze_backbone=freeze_backbone)
    if is_training:
        writer.add_comment(_CARRIED_WEIGHTS_COMMENT)
        channel_count = template.infer_feature_shape()[1]
        shape = (1, channel_count, template.pooled_size, template.pooled_size)
        dummy_data_param = format_block("dummy_data_param", format_shape_block("shape", shape))
        writer.add_layer("dummy_rois", "DummyData", dummy_data_param, bottoms=[])
        with writer.freeze_weights():
            template.add_head(writer)
        writer.add_layer("silence_head", "Silence", tops=[])
    else:
        _add_proposal_layer(writer, template, tops=["rois", "scores"])
    return writer.format_prototxt()


def generate_fast_rcnn(
    template: ModelTemplate,
    is_training: bool,
    *,
    freeze_backbone: bool = False,
    carry_rpn: bool = False,
) -> str:
    """Return the prototxt of a Fast R-CNN. With `carry_rpn`, it also holds the RPN's weights."""
    writer = template.create_writer(is_training)
    if is_training:
        _add_data_layer(writer, template, "data", tops=["data", "rois", "labels", *_BOX_TARGETS])
    else:
        writer.add_inputs(data=INPUT_SHAPE, rois=(1, 5))
    with writer.freeze_weights(freeze_backbone):
        template.add_backbone(writer)
    features = writer.last_top
    add_roi_head(writer, template, features)
    if carry_rpn:
        writer.add_comment(_CARRIED_WEIGHTS_COMMENT)
        with writer.freeze_weights():
            add_rpn_convolutions(writer, template, features)
        rpn_outputs = ["rpn_cls_score", "rpn_bbox_pred"]
        writer.add_layer("silence_rpn", "Silence", bottoms=rpn_outputs, tops=[])
    return writer.format_prototxt()


def add_rpn_convolutions(writer: NetWriter, template: ModelTemplate, features: str) -> None:
    """Add the RPN's 3x3 convolution on the blob `features`, and its scores and deltas."""
    names = template.rpn_names
    writer.add_convolution(
        names.convolution,
        template.rpn_channels,
        kernel_size=3,
        pad=1,
        std=0.01,
        bottoms=[features],
        tops=[names.top],
    )
    writer.add_relu(names.relu)
    outputs_per_anchor = {"cls_score": 1 if template.logistic_rpn else 2, "bbox_pred": 4}
    for suffix, count in outputs_per_anchor.items():
        writer.add_convolution(
            f"{names.output_prefix}_{suffix}",
            count * template.anchor_count,
            kernel_size=1,
            std=0.01,
            bottoms=[names.top],
        )


def add_roi_head(
    writer: NetWriter,
    template: ModelTemplate,
    features: str,
    box_targets: Sequence[str] = _BOX_TARGETS,
) -> None:
    """Add RoI pooling on the blob `features`, the head, and its losses or its Softmax.

    `box_targets` names the bottoms of the box loss that follow the prediction.
    """
    _add_roi_pooling(writer, template, features)
    template.add_head(writer)
    head_top = writer.last_top
    writer.add_inner_product("cls_score", template.class_count, std=0.01, bottoms=[head_top])
    writer.add_inner_product("bbox_pred", 4 * template.class_count, std=0.001, bottoms=[head_top])
    if not writer.is_training:
        writer.add_layer("cls_prob", "Softmax", bottoms=["cls_score"])
        return
    writer.add_layer(
        "loss_cls",
        "SoftmaxWithLoss",
        _LOSS_WEIGHT,
        *template.class_loss_fields,
        bottoms=["cls_score", "labels"],
        tops=[template.class_loss_top],
    )
    writer.add_layer(
        "loss_bbox",
        "SmoothL1Loss",
        _LOSS_WEIGHT,
        bottoms=["bbox_pred", *box_targets],
        tops=[template.box_loss_top],
    )


def _add_data_layer(
    writer: NetWriter, template: ModelTemplate, name: str, *, tops: Sequence[str]
) -> None:
    params = {"num_classes": template.class_count}
    writer.add_python_layer(
        name, "roi_data_layer.layer.RoIDataLayer", params, bottoms=[], tops=tops
    )


def _get_anchor_params(template: ModelTemplate) -> dict[str, object]:
    params: dict[str, object] = {"feat_stride": template.feat_stride}
    for key, values in (("scales", template.anchor_scales), ("ratios", template.anchor_ratios)):
        if values:
            params[key] = "[" + ", ".join(f"{value:g}" for value in values) + "]"
    return params


def _add_backbone_and_rpn(
    writer: NetWriter, template: ModelTemplate, *, freeze_backbone: bool = False
) -> str:
    """Add all layers before the proposals, and return the name of the backbone's top."""
    if writer.is_training:
        _add_data_layer(writer, template, "input-data", tops=["data", "im_info", "gt_boxes"])
    else:
        writer.add_inputs(data=INPUT_SHAPE, im_info=(1, 3))
    with writer.freeze_weights(freeze_backbone):
        template.add_backbone(writer)
    features = writer.last_top
    add_rpn_convolutions(writer, template, features)
    if not template.logistic_rpn:
        writer.add_channel_reshape("rpn_cls_score_reshape", 2, bottom="rpn_cls_score")
    if writer.is_training:
        _add_rpn_losses(writer, template)
    return features


def _add_rpn_losses(writer: NetWriter, template: ModelTemplate) -> None:
    params = _get_anchor_params(template)
    if template.allowed_border:
        params["allowed_border"] = template.allowed_border
    writer.add_python_layer(
        "rpn-data",
        "rpn.anchor_target_layer.AnchorTargetLayer",
        params,
        bottoms=["rpn_cls_score", "gt_boxes", "im_info", "data"],
        tops=["rpn_labels", *_RPN_BOX_TARGETS],
    )
    if template.logistic_rpn:
        loss_type = "SigmoidCrossEntropyLoss"
        logits = "rpn_cls_score"
        loss_settings = "ignore_label: -1 normalization: VALID"
    else:
        loss_type = "SoftmaxWithLoss"
        logits = "rpn_cls_score_reshape"
        loss_settings = "ignore_label: -1"
    writer.add_layer(
        "rpn_loss_cls",
        loss_type,
        _LOSS_WEIGHT,
        format_block("loss_param", loss_settings),
        bottoms=[logits, "rpn_labels"],
        tops=["rpn_cls_loss"],
    )
    writer.add_layer(
        "rpn_loss_bbox",
        "SmoothL1Loss",
        _LOSS_WEIGHT,
        format_block("smooth_l1_loss_param", "sigma: 3"),
        bottoms=["rpn_bbox_pred", *_RPN_BOX_TARGETS],
    )


def _add_proposal_layer(writer: NetWriter, template: ModelTemplate, *, tops: Sequence[str]) -> None:
    if template.logistic_rpn:
        writer.add_layer("rpn_cls_prob", "Sigmoid", bottoms=["rpn_cls_score"])
    else:
        writer.add_layer("rpn_cls_prob", "Softmax", bottoms=["rpn_cls_score_reshape"])
        channel_count = 2 * template.anchor_count
        writer.add_channel_reshape("rpn_cls_prob_reshape", channel_count, bottom="rpn_cls_prob")
    params = _get_anchor_params(template)
    if template.exact_gradient and writer.is_training:
        params["exact_gradient"] = "true"
    writer.add_python_layer(
        "proposal",
        "rpn.proposal_layer.ProposalLayer",
        params,
        bottoms=[writer.last_top, "rpn_bbox_pred", "im_info"],
        tops=tops,
    )


def _add_roi_pooling(writer: NetWriter, template: ModelTemplate, features: str) -> None:
    size = template.pooled_size
    scale = f"spatial_scale: {1 / template.feat_stride}"
    bottoms = [features, "rois"]
    tops = [template.pooling_top]
    if template.pooling == "CropAndResize":  # It samples at twice the size, for max pooling.
        crop_settings = f"crop_h: {2 * size} crop_w: {2 * size} {scale}"
        crop_param = format_block("crop_and_resize_param", crop_settings)
        writer.add_layer("roi_crop", "CropAndResize", crop_param, bottoms=bottoms)
        pooling_param = format_block("pooling_param", "pool: MAX kernel_size: 2 stride: 2")
        writer.add_layer(template.pooling_name, "Pooling", pooling_param, tops=tops)
        return
    settings = f"pooled_h: {size} pooled_w: {size} {scale}"
    if template.pooling == "ROIAlign":
        block = format_block("roi_align_param", f"{settings} sampling_ratio: 2")
    else:
        block = format_block("roi_pooling_param", settings)
    writer.add_layer(template.pooling_name, template.pooling, block, bottoms=bottoms, tops=tops)
