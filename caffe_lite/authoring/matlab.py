"""The prototxts of the MATLAB release, with plain inputs and losses that have three bottoms."""

from dataclasses import replace

from caffe_lite.authoring.faster_rcnn import (
    INPUT_SHAPE,
    ModelTemplate,
    RpnNames,
    add_roi_head,
    add_rpn_convolutions,
)

_LABELS = ("labels", "labels_weights")
_BOX_TARGETS = ("bbox_targets", "bbox_loss_weights")
_RPN_NAMES = RpnNames(
    "conv_proposal1", "conv_proposal1", "relu_proposal1", output_prefix="proposal"
)


def generate_matlab_rpn(template: ModelTemplate, is_training: bool) -> str:
    """Return the prototxt of an RPN that has neither target nor proposal layers."""
    writer = template.create_writer(is_training)
    writer.add_inputs(data=INPUT_SHAPE)
    if is_training:
        map_size = template.infer_feature_shape()[2:]
        writer.add_inputs(**dict.fromkeys(_LABELS, (1, template.anchor_count, *map_size)))
        writer.add_inputs(**dict.fromkeys(_BOX_TARGETS, (1, 4 * template.anchor_count, *map_size)))
    template.add_backbone(writer)
    add_rpn_convolutions(writer, replace(template, rpn_names=_RPN_NAMES), writer.last_top)
    writer.add_channel_reshape("proposal_cls_score_reshape", 2, bottom="proposal_cls_score")
    if is_training:
        for name in _LABELS:
            writer.add_channel_reshape(f"{name}_reshape", 1, bottom=name)
        bottoms = ["proposal_cls_score_reshape", "labels_reshape", "labels_weights_reshape"]
        writer.add_layer("loss_cls", "SoftmaxWithLoss", "loss_weight: 1", bottoms=bottoms)
        bottoms = ["proposal_bbox_pred", *_BOX_TARGETS]
        writer.add_layer("loss_bbox", "SmoothL1Loss", "loss_weight: 10", bottoms=bottoms)
    else:
        writer.add_layer("proposal_cls_prob", "Softmax")
    return writer.format_prototxt()


def generate_matlab_fast_rcnn(template: ModelTemplate, is_training: bool) -> str:
    """Return the prototxt of a Fast R-CNN whose RoIs and targets are 4-D inputs."""
    writer = template.create_writer(is_training)
    writer.add_inputs(data=INPUT_SHAPE, rois=(1, 5, 1, 1))
    if is_training:
        writer.add_inputs(labels=(1, 1, 1, 1))
        writer.add_inputs(**dict.fromkeys(_BOX_TARGETS, (1, 4 * template.class_count, 1, 1)))
    template.add_backbone(writer)
    add_roi_head(writer, template, writer.last_top, _BOX_TARGETS)
    return writer.format_prototxt()
