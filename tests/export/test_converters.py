"""Each layer type's ONNX converter, in ONNX Runtime against the layer's forward pass."""

import itertools

import numpy as np
import pytest

from caffe_lite.export import EXPORTABLE_TYPES
from caffe_lite.runtime.registry import load_entries

from support.exports import export_random_net, make_noise
from support.nets import format_inputs, format_layer, format_python_layer
from support.onnx_models import assert_same_outputs, get_tensor_shapes, load_onnx_model

MAP_SHAPE = (2, 4, 5, 6)
MATRIX_SHAPE = (4, 6)
# Halves that round either way, an inverted RoI, and RoIs partly and entirely outside the map.
ROIS = [
    [0, 0, 0, 11, 9],
    [1, 1, 3, 5, 7],
    [1, 0.5, 2.5, 6.5, 8.5],
    [1, 6, 2, 2, 8],
    [0, -5, -3, 3, 12],
    [0, -2.5, -0.5, 4.3, 5.1],
    [1, 20, 18, 24, 23],
]

# Each case is a layer type, its bottoms' shapes and its settings.
LAYER_CASES = [
    ("Convolution", [MAP_SHAPE], "convolution_param { num_output: 3 kernel_size: 3 pad: 1 }"),
    (
        "Convolution",
        [MAP_SHAPE],
        "convolution_param { num_output: 6 kernel_h: 3 kernel_w: 2 stride_h: 2 stride_w: 1 "
        "pad_h: 0 pad_w: 2 dilation: 2 group: 2 bias_term: false }",
    ),
    ("Convolution", [MAP_SHAPE] * 2, "convolution_param { num_output: 3 kernel_size: 1 }"),
    ("ConvolutionDepthwise", [MAP_SHAPE], "convolution_param { num_output: 4 kernel_size: 3 }"),
    ("CuDNNDeconvolution", [MAP_SHAPE], "convolution_param { num_output: 3 kernel_size: 2 }"),
    (
        "Deconvolution",
        [MAP_SHAPE],
        "convolution_param { num_output: 6 kernel_h: 4 kernel_w: 3 stride: 2 pad_h: 1 pad_w: 2 "
        "dilation: 2 group: 2 }",
    ),
    ("InnerProduct", [MAP_SHAPE], "inner_product_param { num_output: 3 }"),
    ("InnerProduct", [MAP_SHAPE], "inner_product_param { num_output: 3 axis: -1 transpose: true }"),
    (
        "InnerProduct",
        [MATRIX_SHAPE],
        "inner_product_param { num_output: 3 axis: 0 bias_term: false }",
    ),
    ("Pooling", [MAP_SHAPE], "pooling_param { global_pooling: true }"),
    ("Pooling", [MAP_SHAPE], "pooling_param { pool: AVE global_pooling: true }"),
    (
        "Pooling",
        [MAP_SHAPE],
        "pooling_param { kernel_h: 3 kernel_w: 1 stride: 2 pad_h: 1 pad_w: 0 }",
    ),
    ("LRN", [MAP_SHAPE], "lrn_param { local_size: 3 alpha: 0.2 k: 2 }"),
    ("LRN", [MAP_SHAPE], "lrn_param { local_size: 3 alpha: 0.2 beta: -0.5 }"),
    ("LRN", [MAP_SHAPE], "lrn_param { local_size: 1 alpha: 0.2 k: 2 }"),
    ("LRN", [MAP_SHAPE], "lrn_param { alpha: 0.2 beta: 0.6 k: 3 norm_region: WITHIN_CHANNEL }"),
    ("ReLU", [MAP_SHAPE], ""),
    ("ReLU", [MATRIX_SHAPE], "relu_param { negative_slope: -0.3 }"),
    *(
        (layer_type, [MAP_SHAPE], "")
        for layer_type in ("Sigmoid", "TanH", "AbsVal", "BNLL", "PReLU", "Bias")
    ),
    ("PReLU", [MATRIX_SHAPE], "prelu_param { channel_shared: true }"),
    ("ELU", [MATRIX_SHAPE], "elu_param { alpha: 0.3 }"),
    ("Threshold", [MATRIX_SHAPE], "threshold_param { threshold: 0.3 }"),
    ("Power", [MATRIX_SHAPE], "power_param { scale: -1 }"),
    ("Power", [MATRIX_SHAPE], "power_param { power: 3 scale: 0.5 shift: -1 }"),
    ("Exp", [MATRIX_SHAPE], "exp_param { base: 3 scale: 0.5 shift: -1 }"),
    ("Log", [MATRIX_SHAPE], "log_param { base: 3 scale: 0.5 shift: 4 }"),
    ("Bias", [MAP_SHAPE, (2, 4)], "bias_param { axis: 0 }"),
    ("Embed", [MATRIX_SHAPE], "embed_param { num_output: 3 input_dim: 7 }"),
    ("Reduction", [MAP_SHAPE], "reduction_param { coeff: -2 }"),
    ("Reduction", [MAP_SHAPE], "reduction_param { operation: MEAN axis: 2 }"),
    ("Reduction", [MAP_SHAPE], "reduction_param { operation: ASUM axis: -1 }"),
    ("Reduction", [MATRIX_SHAPE], "reduction_param { operation: SUMSQ axis: 1 }"),
    ("ArgMax", [MATRIX_SHAPE], ""),
    ("ArgMax", [MAP_SHAPE], "argmax_param { top_k: 3 out_max_val: true }"),
    ("ArgMax", [MAP_SHAPE], "argmax_param { top_k: 2 axis: 1 }"),
    ("ArgMax", [MAP_SHAPE], "argmax_param { top_k: 2 axis: -1 out_max_val: true }"),
    ("Slice", [MAP_SHAPE], ""),
    ("Slice", [MAP_SHAPE], "slice_param { axis: 3 }"),
    ("Slice", [MAP_SHAPE], "slice_param { axis: 2 slice_point: 2 }"),
    ("Crop", [MAP_SHAPE, (2, 1, 3, 3)], "crop_param { offset: 1 offset: 2 }"),
    ("Crop", [MAP_SHAPE, (2, 3, 3, 3)], "crop_param { axis: 1 offset: 1 }"),
    ("Tile", [MAP_SHAPE], "tile_param { axis: 2 tiles: 3 }"),
    ("Permute", [MAP_SHAPE], "permute_param { order: 0 order: 3 }"),
    ("Flatten", [MAP_SHAPE], ""),
    ("Flatten", [MAP_SHAPE], "flatten_param { axis: 0 end_axis: -2 }"),
    ("Flatten", [MAP_SHAPE], "flatten_param { axis: 2 }"),
    ("Dropout", [MAP_SHAPE], ""),
    ("Dropout", [MATRIX_SHAPE], "dropout_param { dropout_ratio: 0.3 scale_train: false }"),
    ("Softmax", [MAP_SHAPE], ""),
    ("Softmax", [MAP_SHAPE], "softmax_param { axis: -2 }"),
    ("BatchNorm", [MAP_SHAPE], ""),
    ("BatchNorm", [MATRIX_SHAPE], "batch_norm_param { eps: 0.5 }"),
    ("BatchNorm", [(5,)], ""),
    ("BatchNorm", [MAP_SHAPE], "batch_norm_param { use_global_stats: false }"),
    ("MVN", [MAP_SHAPE], "mvn_param { eps: 0.1 }"),
    ("MVN", [MAP_SHAPE], "mvn_param { across_channels: true normalize_variance: false }"),
    ("Scale", [MAP_SHAPE], "scale_param { bias_term: true }"),
    ("Scale", [MAP_SHAPE], "scale_param { num_axes: 0 }"),
    ("Scale", [MAP_SHAPE], "scale_param { axis: 1 num_axes: 2 }"),
    ("Scale", [MAP_SHAPE, (2, 4)], "scale_param { axis: 0 }"),
    ("Scale", [MAP_SHAPE, (4,)], "scale_param { bias_term: true }"),
    ("Eltwise", [MAP_SHAPE] * 3, "eltwise_param { coeff: 1 coeff: -2 coeff: 0.5 }"),
    ("Eltwise", [MATRIX_SHAPE] * 3, "eltwise_param { operation: PROD }"),
    ("Eltwise", [MATRIX_SHAPE] * 3, "eltwise_param { operation: MAX }"),
    ("Concat", [MAP_SHAPE, (2, 1, 5, 6)], ""),
    ("Concat", [MAP_SHAPE, (2, 4, 2, 6)], "concat_param { concat_dim: 2 }"),
    ("Split", [MAP_SHAPE], ""),
    ("Reshape", [MAP_SHAPE], "reshape_param { shape { dim: 0 dim: 2 dim: -1 dim: 0 } }"),
    ("Reshape", [MAP_SHAPE], "reshape_param { shape { dim: 2 dim: 2 } axis: 1 num_axes: 1 }"),
    ("Reshape", [MAP_SHAPE], "reshape_param { shape { dim: 1 } axis: -1 }"),
]
ROI_CASES = [
    ("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 7 spatial_scale: 0.5 }"),
    ("ROIAlign", "roi_align_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }"),
    ("ROIAlign", "roi_align_param { pooled_h: 3 pooled_w: 2 sampling_ratio: 2 }"),
    ("ROIAlign", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 pad_ratio: 0.1 }"),
    ("ROIAlign", "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.4 bi_type: 0 }"),
    ("ROIAlign", "roi_pooling_param { pooled_h: 3 pooled_w: 2 is_multi_interpolate: false }"),
    ("CropAndResize", "crop_and_resize_param { crop_h: 3 crop_w: 2 spatial_scale: 0.5 }"),
    ("CropAndResize", "crop_and_resize_param { crop_h: 1 crop_w: 4 }"),
    ("PSROIPooling", "psroi_pooling_param { output_dim: 2 group_size: 3 spatial_scale: 0.5 }"),
]
# Each case is a layer type, the scores' channel count, the scales in im_info, and the settings.
PROPOSAL_CASES = [
    ("rpn.proposal_layer.ProposalLayer", 12, [1.5], "{feat_stride: 8, scales: [1, 2]}"),
    ("rpn.proposal_layer.ProposalLayer", 6, [0.5], "{feat_stride: 8, scales: [1, 2]}"),
    ("SSH.layers.proposal_layer.ProposalLayer", 12, [1], "{feat_stride: 8, scales: [1, 2]}"),
    ("Proposal", 12, [1.5], "proposal_param { feat_stride: 8 ratio: [0.5, 1, 2] scale: [1, 2] }"),
    (
        "Proposal",
        12,
        [0.5, 2],
        "proposal_param { ratio: [1, 2, 3] scale: [1, 2] pre_nms_topn: 150 }",
    ),
]


ROI_HEAD = "".join(
    [
        format_layer("Convolution", "y", "c", "convolution_param { num_output: 4 kernel_size: 1 }"),
        format_layer(
            "Deconvolution", "c", "d", "convolution_param { num_output: 4 kernel_size: 2 }"
        ),
        format_layer("Pooling", "d", "m", "pooling_param { kernel_size: 2 stride: 2 }"),
        format_layer("ArgMax", "m", "best"),
        format_layer("Flatten", "m", "flat", "flatten_param { axis: 2 }"),
        format_layer("LRN", "m", "n"),
        format_layer("BatchNorm", "n", "n", name="bn"),
        format_layer("Pooling", "n", "p", "pooling_param { pool: AVE global_pooling: true }"),
        format_layer("Reshape", "p", "r", "reshape_param { shape { dim: 0 dim: 2 dim: -1 } }"),
        format_layer("InnerProduct", "r", "f", "inner_product_param { num_output: 3 }"),
        format_layer("Softmax", "f", "s"),
    ]
)


def test_every_inference_layer_has_converter():
    training_types = {
        name
        for name, entry in load_entries().items()
        if entry.layer_class.is_loss or name.endswith(("TargetLayer", "DataLayer", "OHEM"))
    }
    user_code_types = {"Python", "FrcnnProposal", "Module"}
    assert set(load_entries()) - training_types - {"Accuracy"} - user_code_types == EXPORTABLE_TYPES


def test_every_converter_has_test_case():
    types_with_case = {case[0] for case in (*LAYER_CASES, *ROI_CASES, *PROPOSAL_CASES)}
    types_tested_in_nets = {"Input", "DummyData", "Silence", "matlab.ProposalLayer"}
    assert types_with_case | types_tested_in_nets == EXPORTABLE_TYPES


@pytest.mark.parametrize(("layer_type", "shapes", "settings"), LAYER_CASES)
def test_converter_matches_layer_at_declared_and_larger_size(layer_type, shapes, settings):
    input_shapes = {f"x{index}": shape for index, shape in enumerate(shapes)}
    has_two_tops = layer_type in ("Split", "Slice") or (layer_type == "Convolution" and shapes[1:])
    layer = format_layer(
        layer_type, " ".join(input_shapes), "y z" if has_two_tops else "y", settings
    )
    net, model = export_random_net(format_inputs(**input_shapes) + layer)
    run_model = load_onnx_model(model)
    for increment in (0, 4):
        inputs = {}
        for seed, (name, onnx_shape) in enumerate(get_tensor_shapes(model.graph.input).items()):
            shape = [
                size + increment if isinstance(onnx_size, str) else size
                for size, onnx_size in zip(input_shapes[name], onnx_shape)
            ]
            inputs[name] = make_noise(shape, seed)
        if layer_type in ("Embed", "ArgMax"):  # Embed needs indices, and ArgMax should meet ties.
            inputs["x0"] = abs(inputs["x0"]).round()
        assert_same_outputs(run_model, net, **inputs)


@pytest.mark.parametrize("method", ["MAX", "AVE"])
@pytest.mark.parametrize("rounding", ["", "ceil_mode: false"])
def test_pooling_converter_matches_layer_at_every_remainder(method, rounding):
    text = format_inputs(x=(1, 2, 9, 9))
    for kernel, stride, pad in itertools.product((1, 2, 3, 4), (1, 2, 3), (0, 1, 2)):
        if pad < kernel:
            settings = (
                f"pool: {method} kernel_size: {kernel} stride: {stride} pad: {pad} {rounding}"
            )
            top = f"y{kernel}{stride}{pad}"
            text += format_layer("Pooling", "x", top, f"pooling_param {{ {settings} }}")
    net, model = export_random_net(text)
    run_model = load_onnx_model(model)
    for height in (4, 5, 6):
        assert_same_outputs(run_model, net, x=make_noise((2, 2, height, height + 4)) - 2)


@pytest.mark.parametrize(("layer_type", "settings"), ROI_CASES)
@pytest.mark.parametrize("trailing_sizes", [(), (1, 1)], ids=["2-D RoIs", "4-D RoIs"])
def test_roi_converter_and_head_match_net_for_any_roi_count(layer_type, settings, trailing_sizes):
    text = format_inputs(x=(1, 18, 5, 6), rois=(1, 5, *trailing_sizes))
    text += format_layer(layer_type, "x rois", "y", settings) + ROI_HEAD
    net, model = export_random_net(text, blobs=["y", "r"])
    run_model = load_onnx_model(model)
    for map_size, roi_count in (((5, 6), len(ROIS)), ((9, 7), len(ROIS)), ((5, 6), 0)):
        rois = np.reshape(ROIS[:roi_count], (roi_count, 5, *trailing_sizes))
        assert_same_outputs(run_model, net, x=make_noise((2, 18, *map_size)) - 1, rois=rois)


@pytest.mark.parametrize(("layer_type", "channel_count", "scales", "settings"), PROPOSAL_CASES)
def test_proposal_converter_matches_layer_with_tied_scores(
    layer_type, channel_count, scales, settings
):
    format_proposal_layer = format_python_layer if "." in layer_type else format_layer
    text = format_inputs(
        prob=(1, channel_count, 4, 4), deltas=(1, 24, 4, 4), im_info=(1, 2 + len(scales))
    )
    text += format_proposal_layer(layer_type, "prob deltas im_info", "rois scores", settings)
    net, model = export_random_net(text)
    run_model = load_onnx_model(model)
    for height, width in ((5, 7), (14, 19)):
        assert_same_outputs(
            run_model,
            net,
            prob=abs(make_noise((1, channel_count, height, width), seed=channel_count)).round(1),
            deltas=make_noise((1, 24, height, width), seed=24) / 3,
            im_info=[[8 * height, 8 * width, *scales]],
        )
        assert net.blobs["rois"].shape[0] > 5
