"""Tiny nets with the wiring of py-faster-rcnn's forks, for the demo set's three classes.

Each `make_*_nets` function returns the prototxt text of a training net and of its test net.
"""

from support.nets import format_inputs, format_layer, format_python_layer

ANCHOR_PARAMS = "'feat_stride': 8, 'scales': [2, 3, 4], 'ratios': [1]"
PROPOSAL_PARAM = (
    "proposal_param { feat_stride: 8 ratio: 1 scale: 2 scale: 3 scale: 4 post_nms_topn: 20 }"
)
BOX_TOPS = "targets inside outside"
GROUP_SIZE = 3
"""The number of R-FCN's position-sensitive bins along each axis."""

_GAUSSIAN_FILLER = "type: 'gaussian' std: 0.01"
_SOFTMAX = format_layer("Softmax", "cls_score", "cls_prob")
_IGNORE_LABEL = "loss_param { ignore_label: -1 }"


def format_convolution(bottom, top, num_output, kernel=1, stride=1, filler=_GAUSSIAN_FILLER):
    sizes = f"num_output: {num_output} kernel_size: {kernel} pad: {kernel // 2} stride: {stride}"
    settings = f"convolution_param {{ {sizes} weight_filler {{ {filler} }} }}"
    return format_layer("Convolution", bottom, top, settings)


def format_inner_product(bottom, top, num_output, shared_name=None):
    """Return an InnerProduct layer. Layers with the same `shared_name` share their params."""
    params = ""
    if shared_name:
        params = f"param {{ name: '{shared_name}_w' }} param {{ name: '{shared_name}_b' }}"
    fields = f"num_output: {num_output} weight_filler {{ {_GAUSSIAN_FILLER} }}"
    return format_layer("InnerProduct", bottom, top, f"{params} inner_product_param {{ {fields} }}")


def format_roi_pooling(features, rois, top):
    settings = "roi_pooling_param { pooled_h: 2 pooled_w: 2 spatial_scale: 0.125 }"
    return format_layer("ROIPooling", f"{features} {rois}", top, settings)


def _format_reshape(bottom, top, shape):
    dims = " ".join(f"dim: {size}" for size in shape)
    return format_layer("Reshape", bottom, top, f"reshape_param {{ shape {{ {dims} }} }}")


def _format_backbone(depth=3, width=16):
    """Return `depth` convolutions of `width` channels, from "data" to "map" at a stride of 8."""
    text = ""
    bottom = "data"
    for index, stride in enumerate([2, 2, 2, 1, 1][:depth], 1):
        filler = "type: 'msra'" if index > 1 else "type: 'gaussian' std: 0.004"
        top = "map" if index == depth else f"conv{index}"
        text += format_convolution(bottom, top, width, kernel=3, stride=stride, filler=filler)
        text += format_layer("ReLU", top, top, name=f"relu{index}")
        bottom = top
    return text


def _format_data_layer(tops, class_count=4):
    class_path = "roi_data_layer.layer.RoIDataLayer"
    return format_python_layer(class_path, "", tops, f"num_classes: {class_count}")


def _format_rpn(features):
    return (
        format_convolution(features, "rpn_score", 6)
        + format_convolution(features, "rpn_deltas", 12)
        + _format_reshape("rpn_score", "pairs", (0, 2, -1, 0))
        + format_layer("Softmax", "pairs", "pair_prob")
        + _format_reshape("pair_prob", "rpn_prob", (0, 6, -1, 0))
    )


def _format_proposal_layer(top):
    class_path = "rpn.proposal_layer.ProposalLayer"
    bottoms = "rpn_prob rpn_deltas im_info"
    return format_python_layer(class_path, bottoms, top, f"{{{ANCHOR_PARAMS}}}")


def _format_target_layers(box_class_count):
    """Return the RPN's targets and losses, and the layers that sample and label RoIs."""
    anchor_targets = format_python_layer(
        "rpn.anchor_target_layer.AnchorTargetLayer",
        "rpn_score gt_boxes im_info",
        "rpn_labels a b c",
        f"{{{ANCHOR_PARAMS}}}",
    )
    roi_targets = format_python_layer(
        "rpn.proposal_target_layer.ProposalTargetLayer",
        "proposals gt_boxes",
        f"rois labels {BOX_TOPS}",
        f"num_classes: {box_class_count}",
    )
    return (
        anchor_targets
        + format_layer("SoftmaxWithLoss", "pairs rpn_labels", "rpn_loss", _IGNORE_LABEL)
        + format_layer("SmoothL1Loss", "rpn_deltas a b c", "rpn_box_loss")
        + _format_proposal_layer("proposals")
        + roi_targets
    )


def _format_roi_head(features, rois, suffix="", shares_params=False):
    text = format_roi_pooling(features, rois, f"pool{suffix}")
    for name, num_output in (("cls_score", 4), ("bbox_pred", 16)):
        shared_name = name if shares_params else None
        text += format_inner_product(f"pool{suffix}", name + suffix, num_output, shared_name)
    return text


def _format_head_losses(labels, box_targets):
    class_loss = format_layer("SoftmaxWithLoss", f"cls_score {labels}", "loss")
    return class_loss + format_layer("SmoothL1Loss", f"bbox_pred {box_targets}", "box_loss")


def _format_position_sensitive_branch(name, top, output_dim):
    sizes = f"output_dim: {output_dim} group_size: {GROUP_SIZE}"
    bins = f"psroi_pooling_param {{ spatial_scale: 0.125 {sizes} }}"
    average = f"pooling_param {{ pool: AVE kernel_size: {GROUP_SIZE} }}"
    return (
        format_convolution("map", f"rfcn_{name}", output_dim * GROUP_SIZE**2)
        + format_layer("PSROIPooling", f"rfcn_{name} rois", f"{name}_bins", bins)
        + format_layer("Pooling", f"{name}_bins", top, average)
    )


def _format_rfcn_ohem_losses():
    annotator = "box_annotator_ohem_param { roi_per_img: 32 }"
    normalizer = "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 32 }"
    unweighted = "loss_weight: 0 "
    layers = [
        ("SoftmaxWithLossOHEM", "cls_score labels", "t1 t2 class_losses", unweighted * 3),
        ("SmoothL1LossOHEM", "bbox_pred targets inside", "t3 box_losses", unweighted * 2),
        ("Eltwise", "class_losses box_losses", "roi_losses"),
        ("BoxAnnotatorOHEM", "rois roi_losses labels inside", "hard hard_weights", annotator),
        ("Silence", "outside t1 t2 t3", ""),
        ("SoftmaxWithLoss", "cls_score hard", "loss", _IGNORE_LABEL),
        ("SmoothL1LossOHEM", "bbox_pred targets hard_weights", "box_loss", normalizer),
    ]
    return "".join(format_layer(*arguments) for arguments in layers)


def make_rfcn_nets(box_class_count=2, class_count=4, **backbone_options):
    """Return R-FCN, trained end to end with OHEM."""
    body = _format_backbone(**backbone_options) + _format_rpn("map")
    head = _format_position_sensitive_branch("cls", "cls_score", class_count)
    head += _format_position_sensitive_branch("bbox", "bbox_pred", 4 * box_class_count)
    data = _format_data_layer("data im_info gt_boxes", class_count)
    inputs = format_inputs(data=(1, 3, 64, 64), im_info=(1, 3))
    return (
        data + body + _format_target_layers(box_class_count) + head + _format_rfcn_ohem_losses(),
        inputs + body + _format_proposal_layer("rois") + head + _SOFTMAX,
    )


def make_ohem_nets():
    """Return Fast R-CNN with OHEM: a read-only head selects RoIs for one with the same weights."""
    training_net = (
        _format_data_layer(f"data rois labels {BOX_TOPS}")
        + _format_backbone()
        + _format_roi_head("map", "rois", "_readonly", shares_params=True)
        + format_layer("Softmax", "cls_score_readonly", "prob")
        + format_python_layer(
            "roi_data_layer.layer.OHEMDataLayer",
            f"prob bbox_pred_readonly rois labels {BOX_TOPS}",
            "hard l a b c",
            "num_classes: 4",
        )
        + _format_roi_head("map", "hard", shares_params=True)
        + _format_head_losses("l", "a b c")
    )
    inputs = format_inputs(data=(1, 3, 64, 64), rois=(1, 5))
    return training_net, inputs + _format_backbone() + _format_roi_head("map", "rois") + _SOFTMAX


def make_pvanet_nets():
    """Return PVANet: a map of stride 16 is upsampled and concatenated with that of stride 8."""
    sizes = "num_output: 16 group: 16 kernel_size: 4 stride: 2 pad: 1 bias_term: false"
    upsampling = f"convolution_param {{ {sizes} weight_filler {{ type: 'bilinear' }} }}"
    body = (
        _format_backbone()
        + format_convolution("map", "coarse", 16, kernel=3, stride=2)
        + format_layer("Deconvolution", "coarse", "up", upsampling)
        + format_layer("Concat", "map up", "both")
        + _format_rpn("both")
    )
    head = _format_roi_head("both", "rois")
    data = _format_data_layer("data im_info gt_boxes")
    shapes = "dummy_data_param { shape { dim: [1, 3, 64, 64] } shape { dim: [1, 4] } }"
    inputs = format_layer("DummyData", "", "data im_info", shapes)
    proposal = format_layer("Proposal", "rpn_prob rpn_deltas im_info", "rois", PROPOSAL_PARAM)
    return (
        data + body + _format_target_layers(4) + head + _format_head_losses("labels", BOX_TOPS),
        inputs + body + proposal + head + _SOFTMAX,
    )


def write_model(directory, nets):
    """Write the (training, test) `nets`, a solver and settings to `directory`, and return it."""
    training_net, test_net = nets
    directory.mkdir(exist_ok=True)
    (directory / "train.prototxt").write_text(training_net)
    (directory / "test.prototxt").write_text(test_net)
    (directory / "solver.prototxt").write_text(
        "train_net: 'train.prototxt' type: 'Adam' base_lr: 0.001 momentum: 0.9 "
        "lr_policy: 'fixed' snapshot_prefix: 'tiny' cfg: 'cfg.yml'"
    )
    (directory / "cfg.yml").write_text("TRAIN: {SCALES: [100], RPN_POST_NMS_TOP_N: 50}")
    return directory
