"""Layers behind a RoI sampler, whose tops have padding rows on a GPU, compared with the CPU."""

import numpy as np
import pytest

from caffe_lite.backends import get_cpu_ops

from support import fake_driver
from support.layer_runs import format_roi_sampler
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    get_param_blobs,
    list_captured_passes,
    make_net,
)

FEATURE_SHAPE = (1, 3, 12, 12)
SAMPLER = format_inputs(features=FEATURE_SHAPE, proposals=(20, 5), gt_boxes=(1, 5))
SAMPLER += format_roi_sampler(class_count=2)


def format_inner_product(name, num_output):
    settings = f'num_output: {num_output} weight_filler {{ type: "gaussian" std: 0.02 }}'
    return format_layer("InnerProduct", "rois", name, f"inner_product_param {{ {settings} }}")


def format_rfcn_head(rois, name, output_dim):
    """Return R-FCN's layers from the blob `features` to an (R, output_dim, 1, 1) top."""
    filters = f'num_output: {4 * output_dim} kernel_size: 1 weight_filler {{ type: "gaussian" }}'
    bins = f"spatial_scale: 0.25 output_dim: {output_dim} group_size: 2"
    return (
        format_layer("Convolution", "features", f"{name}_map", f"convolution_param {{ {filters} }}")
        + format_layer(
            "PSROIPooling",
            f"{name}_map {rois}",
            f"{name}_bins",
            f"psroi_pooling_param {{ {bins} }}",
        )
        + format_layer(
            "Pooling", f"{name}_bins", name, "pooling_param { pool: AVE kernel_size: 2 }"
        )
    )


LOSSES = (
    format_inner_product("scores", 2)
    + format_inner_product("logit", 1)
    + format_inner_product("deltas", 8)
    + format_layer("Sigmoid", "labels", "label_weights")
    + format_layer("SoftmaxWithLoss", "scores labels label_weights", "weighted_loss")
    + format_layer("SigmoidCrossEntropyLoss", "logit labels", "logistic_loss")
    + format_layer("SmoothL1Loss", "deltas targets inside", "box_loss")
    + format_layer("Accuracy", "scores labels", "accuracy class_accuracy")
)
RFCN_HEADS = format_rfcn_head("rois", "scores", 2) + format_rfcn_head("rois", "deltas", 8)
BOX_ANNOTATOR = (
    RFCN_HEADS
    + format_layer(
        "SoftmaxWithLossOHEM", "scores labels", "loss_a prob class_losses", "loss_weight: [0, 0, 0]"
    )
    + format_layer(
        "SmoothL1LossOHEM", "deltas targets inside", "loss_b box_losses", "loss_weight: [0, 0]"
    )
    + format_layer("Eltwise", "class_losses box_losses", "roi_losses")
    + format_layer(
        "BoxAnnotatorOHEM",
        "rois roi_losses labels inside",
        "hard_labels hard_weights",
        "box_annotator_ohem_param { roi_per_img: 2 ignore_label: -7 }",
    )
    + format_layer(
        "SoftmaxWithLoss", "scores hard_labels", "class_loss", "loss_param { ignore_label: -7 }"
    )
    + format_layer(
        "SmoothL1LossOHEM",
        "deltas targets hard_weights",
        "box_loss",
        "loss_param { normalization: PRE_FIXED pre_fixed_normalizer: 2.5 }",
    )
)
OHEM_DATA_LAYER = (
    RFCN_HEADS
    + format_layer("Softmax", "scores", "prob")
    + format_python_layer(
        "roi_data_layer.layer.OHEMDataLayer",
        "prob deltas rois labels targets inside outside",
        "hard_rois hard_labels hard_targets hard_inside hard_outside",
        "num_classes: 2",
    )
    + format_rfcn_head("hard_rois", "hard_scores", 2)
    + format_layer("SoftmaxWithLoss", "hard_scores hard_labels", "class_loss")
)


def make_inputs(seed):
    rng = np.random.default_rng(seed)
    corners = rng.integers(0, 25, (20, 2, 2)).cumsum(1)
    return {
        "proposals": np.pad(corners.reshape(20, 4), ((0, 0), (1, 0))),
        "gt_boxes": np.array([[8, 8, 30, 30, 1]]),
        "features": rng.normal(size=FEATURE_SHAPE),
    }


@pytest.mark.parametrize(
    "layers_text",
    [LOSSES, BOX_ANNOTATOR, OHEM_DATA_LAYER],
    ids=["losses", "BoxAnnotatorOHEM", "OHEMDataLayer"],
)
def test_padded_and_replayed_passes_match_cpu(cuda, layers_text):
    cpu_net = make_net(SAMPLER + layers_text, device=get_cpu_ops(), seed=0)
    gpu_net = make_net(SAMPLER + layers_text, device=cuda, seed=0)
    assert gpu_net.context.pad_rows
    for seed in range(6 if layers_text is LOSSES else 4):
        inputs = make_inputs(seed)
        for net in (cpu_net, gpu_net):
            net.clear_param_diffs()
            net.forward(**inputs)
            net.backward()
        rois = gpu_net.blobs["rois"]
        assert 2 < rois.num < rois.values.shape[0]
        for name in cpu_net.blobs.keys() - inputs.keys():
            assert_close(gpu_net.blobs[name].data, cpu_net.blobs[name].data)
        for actual, expected in zip(get_param_blobs(gpu_net), get_param_blobs(cpu_net)):
            assert_close(actual.diff, expected.diff)
        assert any(blob.diff.any() for blob in get_param_blobs(cpu_net))

    with fake_driver.count_calls() as calls:
        gpu_net.run_forward()
    assert calls.keys() <= {"graph", "upload", "wait"}
    assert set(list_captured_passes(gpu_net)) == {"forward", "backward"}
