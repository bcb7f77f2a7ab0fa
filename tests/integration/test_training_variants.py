"""End-to-end training with crop pooling, logistic objectness and exact gradients."""

from dataclasses import replace

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.authoring.recipes import RECIPES
from caffe_lite.backends import get_cpu_ops
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.proto.weights import read_weights

from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    list_captured_passes,
    make_net,
    randomize_blobs,
)
from support.recipes import create_trainer, parse_mean_ap, replace_in_file, write_recipe

PROPOSAL_LAYER = "rpn.proposal_layer.ProposalLayer"
PROPOSAL_TARGET_LAYER = "rpn.proposal_target_layer.ProposalTargetLayer"
ANCHOR_PARAMS = "feat_stride: 16, scales: [2, 3], ratios: [1]"
IM_INFO = [[64, 80, 1]]
GT_BOXES = [[10, 8, 45, 40, 1], [30, 20, 75, 60, 2]]


@pytest.fixture(scope="module")
def small_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("variants") / "small"
    write_shapes_dataset(directory, train_count=6, test_count=1)
    return directory


@pytest.fixture
def held_out_dataset(shapes_directory):
    return open_directory_split(shapes_directory, "test")


@pytest.mark.parametrize("recipe", ["crop", "logistic", "exact"])
def test_recipe_learns_shapes(run_command, shapes_directory, tmp_path, recipe):
    model = write_recipe(tmp_path, recipe, pooled_size=4)
    status, _, _ = run_command(
        *("train", "--solver", model / "solver.prototxt", "--imdb", f"{shapes_directory}:trainval"),
        *("--output", ".", "--iters", 600),
    )
    assert status == 0
    result = run_command(
        *("test", "--def", model / "test.prototxt", "--net", "faster_rcnn_iter_600.caffemodel"),
        *("--imdb", f"{shapes_directory}:test"),
    )
    assert parse_mean_ap(result) > 0.6


@pytest.mark.parametrize("recipe", RECIPES)
def test_new_prints_working_training_command(run_command, small_directory, recipe):
    status, stdout, _ = run_command(
        *("new", f"{small_directory}:trainval", "--recipe", recipe),
        *("--backbone", "tiny", "--output", "model"),
    )
    assert status == 0
    command = stdout.split("caffe-lite ")[-1]
    command = command.replace("--proposals FILE", "--set TRAIN.PROPOSAL_METHOD gt")
    iterations = "1,1,1,1" if recipe == "alt_opt" else 1
    assert run_command(*command.split(), "--iters", iterations)[0] == 0


@pytest.mark.parametrize("recipe", ["logistic", "exact"])
def test_captured_training_matches_cpu_gradients(cuda, held_out_dataset, tmp_path, recipe):
    model = write_recipe(tmp_path, recipe, pooled_size=2)
    # With a learning rate of 0, rounding errors cannot change which RoIs are selected.
    replace_in_file(model / "solver.prototxt", "0.001", "0")
    dataset = replace(held_out_dataset, examples=held_out_dataset.examples[:1])

    def train_on(device):
        overrides = "TRAIN.SCALES", 80, "TRAIN.RPN_POST_NMS_TOP_N", 20
        solver = create_trainer(model, dataset, *overrides, device=device).solver
        randomize_blobs(solver.net.params["rpn_cls_score"], scale=0.3)
        solver.step(4)
        return solver.net

    cpu_net = train_on(get_cpu_ops())
    gpu_net = train_on(cuda)
    for name in ("rpn_cls_score", "rpn_bbox_pred", "conv5"):
        assert_close(gpu_net.params[name][0].diff, cpu_net.params[name][0].diff, 1e-3)
    assert {"forward", "backward"} <= set(list_captured_passes(gpu_net))


def test_logistic_scores_give_same_proposals_as_softmax_scores(device):
    rng = np.random.default_rng(0)
    objectness = rng.uniform(size=(1, 2, 4, 5))
    deltas = rng.normal(0, 0.2, (1, 8, 4, 5))

    def compute_proposals(probabilities):
        text = format_inputs(p=probabilities.shape, deltas=deltas.shape, im_info=(1, 3))
        text += format_python_layer(
            PROPOSAL_LAYER, "p deltas im_info", "rois scores", f"{{{ANCHOR_PARAMS}}}"
        )
        return make_net(text).forward(p=probabilities, deltas=deltas, im_info=IM_INFO)

    actual = compute_proposals(objectness)
    expected = compute_proposals(np.hstack([1 - objectness, objectness]))
    assert len(actual["rois"]) > 10
    for name in ("rois", "scores"):
        np.testing.assert_array_equal(actual[name], expected[name])


def format_joint_net(exact_gradient):
    """Return the layers from the RPN's deltas to both losses of the head."""
    text = format_inputs(
        p=(1, 4, 4, 5), deltas=(1, 8, 4, 5), im_info=(1, 3), gt_boxes=(2, 5), features=(1, 2, 9, 11)
    )
    param_str = f"{{{ANCHOR_PARAMS}, exact_gradient: {str(exact_gradient).lower()}}}"
    text += format_python_layer(PROPOSAL_LAYER, "p deltas im_info", "proposals", param_str)
    text += format_python_layer(
        PROPOSAL_TARGET_LAYER,
        "proposals gt_boxes",
        "rois labels targets inside outside",
        "num_classes: 3",
    )
    crop_settings = "crop_and_resize_param { crop_h: 3 crop_w: 3 spatial_scale: 0.125 }"
    text += format_layer("CropAndResize", "features rois", "crop", crop_settings)
    for name, output_count in (("logits", 3), ("boxes", 12)):
        settings = f"inner_product_param {{ num_output: {output_count} }}"
        text += format_layer("InnerProduct", "crop", name, settings)
    text += format_layer("SoftmaxWithLoss", "logits labels", "class_loss")
    text += format_layer("SmoothL1Loss", "boxes targets inside outside", "box_loss")
    return f"force_backward: true {text}"


def make_joint_net(*, exact_gradient, normalize_targets):
    cfg = caffe.Config()
    cfg.update(
        {
            "TRAIN.RPN_NMS_THRESH": 1,
            "TRAIN.BATCH_SIZE": 24,
            "TRAIN.FG_FRACTION": 0.5,
            "TRAIN.FG_THRESH": 0.4,
            "TRAIN.BG_THRESH_HI": 0.4,
            "TRAIN.BG_THRESH_LO": 0,
            "TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED": normalize_targets,
            "TRAIN.RPN_NORMALIZE_TARGETS": normalize_targets,
        }
    )
    net = make_net(format_joint_net(exact_gradient), cfg=cfg)
    randomize_blobs([*net.params["logits"], *net.params["boxes"]], scale=0.3)

    # Bilinear sampling reproduces these features exactly, so the loss is smooth between cells.
    y, x = np.mgrid[:9, :11]
    net.blobs["features"].data[0] = [(x - y) / 3, x * y / 20]
    rng = np.random.default_rng(0)
    net.blobs["p"].data[...] = rng.uniform(size=(1, 4, 4, 5))
    stds = np.tile(cfg.TRAIN.RPN_NORMALIZE_STDS, 2)[:, None, None] if normalize_targets else 1
    net.blobs["deltas"].data[...] = rng.normal(0, 0.1, (1, 8, 4, 5)) / stds
    net.blobs["im_info"].data[...] = IM_INFO
    net.blobs["gt_boxes"].data[...] = GT_BOXES
    return net


@pytest.mark.parametrize(("normalize_targets", "step"), [(False, 2e-3), (True, 1e-2)])
def test_exact_gradient_matches_finite_differences(device, normalize_targets, step):
    net = make_joint_net(exact_gradient=True, normalize_targets=normalize_targets)
    deltas = net.blobs["deltas"]

    def compute_loss(index=0, offset=0):
        original = deltas.data.flat[index].item()
        deltas.data.flat[index] = original + offset
        caffe.set_random_seed(7)
        loss = float(sum(map(np.float64, net.forward().values())))
        if offset:
            deltas.data.flat[index] = original
        return loss

    compute_loss()
    net.backward()
    # The sample must include RoIs that were clipped at both edges, and foreground RoIs.
    rois = net.blobs["rois"].data
    assert (rois[:, 1:] == 0).any()
    assert (rois[:, 3] == 79).any()
    assert net.blobs["labels"].data.any()

    analytic = deltas.diff.copy().ravel()
    assert np.count_nonzero(analytic) > 60
    stride = 1 if device.on_host else 5  # The emulation is slow.
    numeric = [
        (compute_loss(index, step) - compute_loss(index, -step)) / (2 * step)
        for index in range(0, analytic.size, stride)
    ]
    assert_close(analytic[::stride], numeric, 3e-3)


def test_proposal_layer_blocks_gradient_by_default(device):
    net = make_joint_net(exact_gradient=False, normalize_targets=False)
    net.forward()
    net.backward()
    assert net.blobs["features"].diff.any()
    assert not net.blobs["deltas"].diff.any()


def test_trainer_rejects_exact_gradient_with_roi_pooling(held_out_dataset, tmp_path):
    model = write_recipe(tmp_path, "exact", pooling="ROIPooling")
    with pytest.raises(caffe.CaffeError, match=r"train\.prototxt:\d+: .* Use CropAndResize"):
        create_trainer(model, held_out_dataset)


def test_rpn_target_normalization_preserves_proposals(held_out_dataset, tmp_path, trained_weights):
    model = write_recipe(tmp_path, "end2end")

    def run_forward(normalize_targets):
        overrides = "TRAIN.RPN_NORMALIZE_TARGETS", normalize_targets
        trainer = create_trainer(
            model, held_out_dataset, *overrides, weights=read_weights(trained_weights)
        )
        trainer.solver.net.forward()
        return trainer.solver.net

    unnormalized = run_forward(False)
    normalized = run_forward(True)
    assert_close(normalized.blobs["rois"].data, unnormalized.blobs["rois"].data, 1e-4)
    folded_bias = normalized.params["rpn_bbox_pred"][1].data * np.tile([0.1, 0.1, 0.2, 0.2], 3)
    assert_close(folded_bias, unnormalized.params["rpn_bbox_pred"][1].data)
