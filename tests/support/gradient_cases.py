"""Small inputs for the gradient check of every differentiable layer type.

Each case is (layer type, bottoms, settings). A bottom is one of:

- a tuple: a shape, which is filled with random values, and whose gradient is checked;
- an array: fixed values, whose gradient is checked;
- a list: fixed values, such as labels, whose gradient is not checked.
"""

import numpy as np

IMAGE = (2, 4, 5, 6)
WIDE_IMAGE = (1, 16, 5, 6)
SMALL_IMAGE = (1, 2, 2, 3)
ROWS = (4, 6)
ROIS = [[0, 0, 0, 11, 9], [1, 2, 3, 7, 7], [1, 6, 2, 2, 8], [0, -4, -4, 3, 30]]
# No sample of these RoIs lies on a cell, where bilinear interpolation is not differentiable.
ROIS_BETWEEN_CELLS = np.array(
    [[0.5, 0.3, 0.5, 8.5, 6.3], [1.5, 4.4, 3.3, 1.3, 1.2], [1.5, -2.6, 1.4, 3.4, 11.3]]
)
PRE_FIXED = "loss_param { ignore_label: -1 normalization: PRE_FIXED pre_fixed_normalizer: 2.5 }"
ROI_GRID = "pooled_h: 2 pooled_w: 2 spatial_scale: 0.5"


def _format_conv(settings):
    return f"convolution_param {{ {settings} }}"


CASES = [
    ("Convolution", [IMAGE], _format_conv("num_output: 3 kernel_size: 3 pad: 1")),
    ("Convolution", [WIDE_IMAGE], _format_conv("num_output: 17 kernel_size: 3 pad: 1")),
    ("Convolution", [IMAGE], _format_conv("num_output: 6 kernel_size: 1 group: 2")),
    ("Convolution", [IMAGE], _format_conv("num_output: 4 kernel_size: 2 dilation: 2 group: 4")),
    ("Convolution", [IMAGE], _format_conv("num_output: 2 kernel_h: 3 kernel_w: 2 stride: 2")),
    ("ConvolutionDepthwise", [SMALL_IMAGE], _format_conv("num_output: 2 kernel_size: 2 pad: 1")),
    (
        "Deconvolution",
        [SMALL_IMAGE],
        _format_conv("num_output: 3 kernel_size: 3 stride: 2 dilation: 2"),
    ),
    (
        "CuDNNDeconvolution",
        [SMALL_IMAGE],
        _format_conv("num_output: 2 kernel_size: 4 stride: 2 group: 2"),
    ),
    ("Embed", [[[2, 0, 2]]], "embed_param { num_output: 2 input_dim: 3 }"),
    ("InnerProduct", [IMAGE], "inner_product_param { num_output: 3 }"),
    ("InnerProduct", [IMAGE], "inner_product_param { num_output: 3 axis: 3 transpose: true }"),
    ("Pooling", [IMAGE], "pooling_param { kernel_size: 3 stride: 2 pad: 1 }"),
    ("Pooling", [IMAGE], "pooling_param { kernel_size: 1 stride: 2 }"),
    ("Pooling", [IMAGE], "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"),
    ("Pooling", [IMAGE], "pooling_param { kernel_size: 2 stride: 2 ceil_mode: false }"),
    ("Pooling", [IMAGE], "pooling_param { pool: AVE global_pooling: true }"),
    (
        "ROIPooling",
        [IMAGE, ROIS],
        "roi_pooling_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }",
    ),
    ("ROIAlign", [IMAGE, ROIS], "roi_align_param { pooled_h: 2 pooled_w: 3 spatial_scale: 0.5 }"),
    ("ROIAlign", [IMAGE, ROIS], "roi_align_param { pooled_h: 3 pooled_w: 2 sampling_ratio: 2 }"),
    (
        "CropAndResize",
        [IMAGE, ROIS_BETWEEN_CELLS],
        "crop_and_resize_param { crop_h: 3 crop_w: 2 spatial_scale: 0.5 }",
    ),
    ("CropAndResize", [IMAGE, ROIS_BETWEEN_CELLS], "crop_and_resize_param { crop_h: 1 crop_w: 4 }"),
    ("ReLU", [IMAGE], ""),
    ("ReLU", [ROWS], "relu_param { negative_slope: -0.3 }"),
    ("PReLU", [SMALL_IMAGE], ""),
    ("PReLU", [SMALL_IMAGE], "prelu_param { channel_shared: true }"),
    ("Sigmoid", [IMAGE], ""),
    ("TanH", [SMALL_IMAGE], ""),
    ("AbsVal", [SMALL_IMAGE], ""),
    ("BNLL", [SMALL_IMAGE], ""),
    ("ELU", [SMALL_IMAGE], "elu_param { alpha: 0.5 }"),
    ("Power", [SMALL_IMAGE], "power_param { power: -1.5 scale: 0.5 shift: 2 }"),
    ("Exp", [SMALL_IMAGE], "exp_param { base: 2 scale: -3 shift: 1 }"),
    ("Log", [SMALL_IMAGE], "log_param { base: 10 scale: -2 shift: 3 }"),
    ("Dropout", [IMAGE], "dropout_param { dropout_ratio: 0.3 }"),
    ("Dropout", [ROWS], "dropout_param { scale_train: false }"),
    ("Softmax", [IMAGE], ""),
    ("Softmax", [IMAGE], "softmax_param { axis: 2 }"),
    ("LRN", [IMAGE], "lrn_param { local_size: 3 alpha: 0.2 k: 2 }"),
    (
        "LRN",
        [IMAGE],
        "lrn_param { local_size: 3 alpha: 0.2 beta: 0.6 norm_region: WITHIN_CHANNEL }",
    ),
    ("BatchNorm", [IMAGE], ""),
    ("BatchNorm", [ROWS], "batch_norm_param { use_global_stats: true eps: 0.5 }"),
    ("Scale", [IMAGE], "scale_param { bias_term: true }"),
    ("Scale", [IMAGE], "scale_param { axis: 1 num_axes: 2 }"),
    ("Scale", [IMAGE, (2, 4)], "scale_param { axis: 0 bias_term: true }"),
    ("Scale", [IMAGE, IMAGE], "scale_param { axis: 0 }"),
    ("Bias", [SMALL_IMAGE], ""),
    ("Bias", [SMALL_IMAGE, (2, 3)], "bias_param { axis: 2 }"),
    ("MVN", [(2, 2, 2, 3)], ""),
    ("Reduction", [SMALL_IMAGE], "reduction_param { operation: SUMSQ axis: 2 coeff: -2 }"),
    ("Eltwise", [IMAGE] * 3, "eltwise_param { coeff: 1 coeff: -2 coeff: 0.5 }"),
    ("Eltwise", [ROWS] * 3, "eltwise_param { operation: PROD }"),
    ("Eltwise", [ROWS] * 3, "eltwise_param { operation: MAX }"),
    ("Concat", [IMAGE, (2, 1, 5, 6)], ""),
    ("Concat", [IMAGE, (2, 4, 2, 6)], "concat_param { axis: 2 }"),
    ("Split", [IMAGE], ""),
    ("Slice", [SMALL_IMAGE], "slice_param { axis: 3 slice_point: 1 }"),
    ("Tile", [SMALL_IMAGE], "tile_param { axis: 2 tiles: 3 }"),
    ("Crop", [SMALL_IMAGE, [[[[0, 0]]]]], "crop_param { offset: 1 }"),
    ("Flatten", [SMALL_IMAGE], ""),
    ("Permute", [SMALL_IMAGE], "permute_param { order: 2 order: 3 }"),
    ("Reshape", [IMAGE], "reshape_param { shape { dim: 0 dim: 2 dim: -1 dim: 0 } }"),
    ("SoftmaxWithLoss", [ROWS, [0, 5, -1, 2]], "loss_param { ignore_label: -1 }"),
    ("SoftmaxWithLoss", [(1, 2, 3, 2), [1, 0, 2, 2]], "softmax_param { axis: 2 }"),
    ("SoftmaxWithLoss", [ROWS, [0, 5, 1, 2], [0.25, 0, 0.125, 0.5]], ""),
    ("SigmoidCrossEntropyLoss", [(2, 2), [[0, 1], [0.25, 1]]], ""),
    (
        "SigmoidCrossEntropyLoss",
        [(1, 2, 1, 3), [[[[0, 1, -1], [1, -1, 0]]]]],
        "loss_param { ignore_label: -1 normalization: VALID }",
    ),
    ("EuclideanLoss", [SMALL_IMAGE, (1, 12)], ""),
    ("ContrastiveLoss", [(3, 2), (3, 2), [1, 0, 0]], "contrastive_loss_param { margin: 2 }"),
    ("HingeLoss", [(2, 3), [2, 0]], "hinge_loss_param { norm: L2 }"),
    ("MultinomialLogisticLoss", [np.array([[0.3, 0.7], [0.4, 0.6]]), [1, 0]], ""),
    (
        "InfogainLoss",
        [(3, 2), [1, -1, 0], [[1, 0.5], [0.25, 2]]],
        "loss_param { ignore_label: -1 }",
    ),
    ("SmoothL1Loss", [ROWS, ROWS], ""),
    ("SmoothL1Loss", [(1, 2, 1, 2), (1, 2, 1, 2), [[[[1, 0]], [[30, 0.5]]]]], ""),
    (
        "SmoothL1Loss",
        [(2, 2), (2, 2), [[1, 0], [2, 1]], [[3, 1], [1, 2]]],
        "smooth_l1_loss_param { sigma: 0.5 }",
    ),
    (
        "PSROIPooling",
        [(2, 8, 5, 6), ROIS],
        "psroi_pooling_param { spatial_scale: 0.5 output_dim: 2 group_size: 2 }",
    ),
    ("ROIAlign", [IMAGE, ROIS], f"roi_pooling_param {{ {ROI_GRID} }}"),
    ("ROIAlign", [IMAGE, ROIS], f"roi_pooling_param {{ {ROI_GRID} bi_type: 0 pad_ratio: 0.1 }}"),
    ("SoftmaxWithLossOHEM", [ROWS, [0, 5, -1, 2]], PRE_FIXED),
    ("SmoothL1LossOHEM", [(2, 2, 1, 1), (2, 2), [[1, 0], [2, 0.5]]], ""),
]
