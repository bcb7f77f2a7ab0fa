"""Folding of the targets' normalization into box regressors, whatever their names and losses."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.architectures.box_normalization import convert_regressors, get_folded_form

from support import forks
from support.detectors import write_one_image_dataset
from support.nets import assert_close, format_layer, format_python_layer
from support.recipes import create_trainer

pytestmark = pytest.mark.usefixtures("custom_module")


def format_custom_loss(bottoms, top="box_loss"):
    settings = 'loss_weight: 1 python_param { module: "custom" layer: "Loss" }'
    return format_layer("Python", bottoms, top, settings)


DEFAULT_STDS = [0.1, 0.1, 0.2, 0.2]
BOX_LOSS = format_layer("SmoothL1Loss", "bbox_pred targets inside outside", "box_loss")
RPN_BOX_LOSS = format_layer("SmoothL1Loss", "rpn_deltas a b c", "rpn_box_loss")
TANH = format_layer("TanH", "bbox_pred", "bounded")
SUMMED_REGRESSORS = (
    forks.format_inner_product("pool", "context", 16)
    + format_layer("Eltwise", "bbox_pred context", "sum")
    + BOX_LOSS.replace("bbox_pred", "sum")
)
FOLDABLE_LOSSES = {
    "custom": format_custom_loss("bbox_pred targets inside outside"),
    "custom, reordered": format_custom_loss("rois targets cls_score bbox_pred labels"),
    "flattened": format_layer("Flatten", "bbox_pred", "flat") + format_custom_loss("flat targets"),
    "masked": (
        format_layer("Eltwise", "inside bbox_pred", "masked", "eltwise_param { operation: PROD }")
        + format_layer("EuclideanLoss", "masked targets", "box_loss")
    ),
    "composed": (
        format_layer("Eltwise", "targets bbox_pred", "error", "eltwise_param { coeff: [1, -1] }")
        + format_layer("AbsVal", "error", "magnitude")
        + format_layer("Reduction", "magnitude", "box_loss", "loss_weight: 1")
    ),
    "reweighted targets": (
        format_python_layer("custom.Copy", "targets cls_score", "copied", "")
        + format_layer("SmoothL1Loss", "bbox_pred copied", "box_loss")
    ),
    "with a variance head": (
        forks.format_inner_product("pool", "variance", 16)
        + format_custom_loss("bbox_pred targets variance")
    ),
}
UNFOLDABLE_LOSSES = {
    "nonlinear": (TANH + format_custom_loss("bounded targets"), []),
    "nonlinear beside scores": (TANH + format_custom_loss("cls_score targets bounded"), []),
    "ambiguous": (
        forks.format_inner_product("pool", "other", 16)
        + format_custom_loss("other bbox_pred targets"),
        [],
    ),
    "targets unread": (format_custom_loss("bbox_pred rois gt_boxes"), []),
    "sum with means": (SUMMED_REGRESSORS, ["TRAIN.BBOX_NORMALIZE_MEANS", "[0.1, 0, 0, 0]"]),
}


@pytest.fixture
def build_training_net(tmp_path):
    """A function that returns a trainer's net, after text `replacements` and renaming the heads."""
    dataset = write_one_image_dataset(tmp_path / "data")

    def build_net(replacements, *overrides, make_nets=forks.make_pvanet_nets):
        text = make_nets()[0]
        for old, new in replacements.items():
            assert old in text
            text = text.replace(old, new)
        text = text.replace("bbox_pred", "deltas").replace("cls_score", "scores")
        model_directory = forks.write_model(tmp_path, (text, ""))
        return create_trainer(model_directory, dataset, *overrides).solver.net

    return build_net


def fold_weights(net):
    """Return the first blob of each layer with the regressors folded, by layer name."""
    weights = convert_regressors(net.get_weights(), net.graph, get_folded_form(net.info))
    return {layer.name: layer.blobs[0] for layer in weights.layers if layer.blobs}


def list_folded_layers(net):
    return [
        name
        for name, blob in fold_weights(net).items()
        if not np.array_equal(blob, net.params[name][0].data)
    ]


@pytest.mark.parametrize("loss", FOLDABLE_LOSSES.values(), ids=FOLDABLE_LOSSES)
def test_convert_regressors_folds_only_the_renamed_regressor(build_training_net, loss):
    net = build_training_net({BOX_LOSS: loss})
    expected = {name: blobs[0].data for name, blobs in net.params.items()}
    expected["deltas"] = expected["deltas"] * np.tile(DEFAULT_STDS, 4)[:, None]
    for name, blob in fold_weights(net).items():
        assert_close(blob, expected[name])


def test_convert_regressors_folds_both_terms_of_a_sum(build_training_net):
    net = build_training_net({BOX_LOSS: SUMMED_REGRESSORS})
    assert list_folded_layers(net) == ["deltas", "context"]


@pytest.mark.parametrize(("loss", "overrides"), UNFOLDABLE_LOSSES.values(), ids=UNFOLDABLE_LOSSES)
def test_trainer_rejects_normalization_that_cannot_be_folded(build_training_net, loss, overrides):
    key = "TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED"
    with pytest.raises(caffe.CaffeError, match=f"--set {key} False"):
        build_training_net({BOX_LOSS: loss}, *overrides)
    assert list_folded_layers(build_training_net({BOX_LOSS: loss}, key, "False")) == []


def test_convert_regressors_folds_rpn_with_custom_loss_and_proposal_layer(build_training_net):
    replacements = {
        RPN_BOX_LOSS: format_custom_loss("rpn_score rpn_deltas a b c", "rpn_box_loss"),
        '"rpn.proposal_layer" layer: "ProposalLayer"': '"custom" layer: "Proposals"',
    }
    net = build_training_net(replacements, "TRAIN.RPN_NORMALIZE_TARGETS", "True")
    assert list_folded_layers(net) == ["rpn_deltas", "deltas"]


def test_convert_regressors_folds_position_sensitive_channels_behind_dropout(build_training_net):
    pooling = 'layer { name: "bbox_bins"'
    dropout = format_layer("Dropout", "rfcn_bbox", "rfcn_bbox", name="drop")
    net = build_training_net({pooling: dropout + pooling}, make_nets=forks.make_rfcn_nets)
    stds = np.repeat(DEFAULT_STDS * 2, forks.GROUP_SIZE**2).reshape(-1, 1, 1, 1)
    assert_close(fold_weights(net)["rfcn_bbox"], net.params["rfcn_bbox"][0].data * stds)
