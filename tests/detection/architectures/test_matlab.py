"""The MATLAB release's nets, against that release's arithmetic on boxes counted from 1."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import pytest
from scipy.io import savemat

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import read_weights
from caffe_lite.structures.boxes import compute_ious

from support.nets import assert_close, get_param_blobs, list_captured_passes, randomize_blobs
from support.recipes import create_trainer, find_solver_file, replace_in_file, write_recipe

SHORT_SIDE = 115
FEAT_STRIDE = 8


@pytest.fixture
def rpn_directory(tmp_path):
    return write_recipe(tmp_path / "rpn", "matlab_rpn")


def compute_input_size(image_size):
    return np.floor(np.array(image_size) * SHORT_SIDE / min(image_size) + 0.5)


def get_box_limits(size):
    """Return (width, height, width, height) for a (height, width)."""
    return np.tile(size[::-1], 2)


def generate_anchors(height, width):
    offsets = (np.array([32, 48, 64])[:, None] - 1) / 2 * [-1, -1, 1, 1]
    cells = np.array([[x, y, x, y] for y in range(height) for x in range(width)])
    return (FEAT_STRIDE * cells[:, None] + 8.5 + offsets).reshape(-1, 4)


def get_centers_and_sizes(boxes):
    sizes = boxes[:, 2:] - boxes[:, :2] + 1
    return boxes[:, :2] + (sizes - 1) / 2, sizes


def decode_boxes(boxes, deltas):
    centers, sizes = get_centers_and_sizes(boxes)
    centers = centers + deltas[:, :2] * sizes
    sizes = sizes * np.exp(deltas[:, 2:])
    return np.hstack([centers - (sizes - 1) / 2, centers + (sizes - 1) / 2])


def is_inside(anchors, size):
    return ((anchors >= 1) & (anchors <= get_box_limits(size))).all(1)


class AnchorLabels(NamedTuple):
    is_foreground: np.ndarray
    is_background: np.ndarray
    deltas: np.ndarray


def label_anchors(example, flipped, settings):
    """Label an image's anchors under `settings`, whose keys omit the prefix TRAIN.RPN_."""
    input_size = compute_input_size(example.size)
    gt_boxes = example.objects.boxes + 1
    if flipped:
        gt_boxes[:, [0, 2]] = example.size[1] + 1 - gt_boxes[:, [2, 0]]
    box_factors = get_box_limits((input_size - 1) / (np.array(example.size) - 1))
    gt_boxes = ((gt_boxes - 1) * box_factors + 1).astype(np.float32).astype(np.float64)

    anchors = generate_anchors(*np.ceil(input_size / FEAT_STRIDE).astype(int))
    is_valid = is_inside(anchors, input_size) | (not settings.get("DROP_BOXES_RUNOFF_IMAGE", True))
    ious = compute_ious(anchors, gt_boxes) * is_valid[:, None]
    max_ious = ious.max(1)
    is_best_anchor = (abs(ious - ious.max(0)) < 1e-12).any(1)
    is_foreground = is_valid & (
        (max_ious >= settings.get("POSITIVE_OVERLAP", 0.7)) | is_best_anchor
    )
    is_background = is_valid & ~is_foreground & (max_ious >= settings.get("BG_THRESH_LO", 0))
    is_background &= max_ious < settings.get("NEGATIVE_OVERLAP", 0.3)

    centers, sizes = get_centers_and_sizes(anchors)
    gt_centers, gt_sizes = get_centers_and_sizes(gt_boxes[ious.argmax(1)])
    deltas = np.hstack([(gt_centers - centers) / sizes, np.log(gt_sizes / sizes)])
    return AnchorLabels(is_foreground, is_background, deltas)


def get_anchor_rows(blob, column_count=1):
    """Return one image's values in the order of `generate_anchors`."""
    return blob.data[0].transpose(1, 2, 0).reshape(-1, column_count).squeeze()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"POSITIVE_OVERLAP": 0.5, "BG_WEIGHT": 0.25},
        {"BG_THRESH_LO": 0.1, "NEGATIVE_OVERLAP": 0.4},
        {"DROP_BOXES_RUNOFF_IMAGE": False},
        {"POSITIVE_OVERLAP": 0.4, "BATCHSIZE": 10, "FG_FRACTION": 0.25},
    ],
    ids=lambda settings: ",".join(settings) or "defaults",
)
def test_rpn_training_inputs_match_reference(device, rpn_directory, dataset, settings):
    overrides = [item for key, value in settings.items() for item in (f"TRAIN.RPN_{key}", value)]
    trainer = create_trainer(rpn_directory, dataset, "TRAIN.SCALES", SHORT_SIDE, *overrides)
    trainer_net = trainer.solver.net
    all_labels = [
        label_anchors(example, flipped, settings)
        for example in dataset.examples
        for flipped in (False, True)
    ]
    deltas = np.vstack([labels.deltas[labels.is_foreground] for labels in all_labels])
    means = deltas.mean(0)
    stds = deltas.std(0)
    assert_close([trainer_net.info.rpn_means, trainer_net.info.rpn_stds], [means, stds], 1e-4)

    # Unlike in the trainer's net, all blobs of this one are readable.
    net = caffe.Net(trainer_net.graph.definition, caffe.TRAIN, cfg=trainer_net.cfg)
    net.layers[0].batch_source = trainer_net.layers[0].batch_source
    sample_count, max_foreground_count = (10, 3) if "BATCHSIZE" in settings else (128, 64)
    for pass_index in range(2):
        net.forward()
        sample = trainer.data_loader.get_sample(pass_index)
        expected = label_anchors(sample.example, sample.flipped, settings)
        labels = get_anchor_rows(net.blobs["labels"])
        label_weights = get_anchor_rows(net.blobs["labels_weights"])
        is_foreground = labels == 1
        is_background = (labels == 0) & (label_weights > 0)
        foreground_count = is_foreground.sum()
        assert foreground_count == min(max_foreground_count, expected.is_foreground.sum())
        assert is_background.sum() == min(
            sample_count - foreground_count, expected.is_background.sum()
        )
        assert expected.is_foreground[is_foreground].all()
        assert expected.is_background[is_background].all()
        assert_close(label_weights, is_foreground + is_background * settings.get("BG_WEIGHT", 1))
        box_weights = get_anchor_rows(net.blobs["bbox_loss_weights"], 4)
        assert_close(box_weights, np.outer(is_foreground, np.ones(4)))
        targets = get_anchor_rows(net.blobs["bbox_targets"], 4)[is_foreground]
        assert_close(targets, (expected.deltas[is_foreground] - means) / stds, 1e-4)


@pytest.mark.parametrize("image_means", [None, 100, [10, 20, 30], "mean image"])
def test_preprocessing_subtracts_means_and_stretches_to_rounded_size(
    device, rpn_directory, dataset, image_means
):
    has_mean_image = image_means == "mean image"
    mean_path = rpn_directory / "mean.mat"
    rgb_means = image_means or 128
    if has_mean_image:
        rgb_means = np.random.default_rng(0).uniform(50, 200, (9, 7, 3))
        savemat(mean_path, {"image_mean": rgb_means})
        image_means = mean_path
    overrides = ["IMAGE_MEANS", str(image_means)] if image_means else []
    trainer = create_trainer(rpn_directory, dataset, "TRAIN.SCALES", SHORT_SIDE, *overrides)
    net = trainer.solver.net

    def preprocess_example(example, flipped):
        rgb = cv2.imread(str(example.image_path))[:, :: -1 if flipped else 1, ::-1].astype(float)
        rgb -= cv2.resize(rgb_means, example.size[::-1]) if has_mean_image else rgb_means
        input_size = compute_input_size(example.size).astype(int)
        return cv2.resize(rgb, input_size[::-1])[..., ::-1].transpose(2, 0, 1)

    for sample in map(trainer.data_loader.get_sample, range(4)):
        net.forward(end="input-data")
        expected = preprocess_example(sample.example, sample.flipped)
        assert_close(net.blobs["data"].data[0], expected, 1e-3)

    (snapshot_path,) = trainer.train(0)
    mean_path.unlink(missing_ok=True)  # The snapshot stores the means.
    example = dataset.examples[0]
    proposer = caffe.Proposer(rpn_directory / "test.prototxt", snapshot_path)
    proposer.propose(example.image_path)
    assert_close(proposer.net.blobs["data"].data[0], preprocess_example(example, False), 1e-3)


@pytest.mark.parametrize(("min_size", "drops_outside"), [(16, False), (40, False), (16, True)])
def test_proposals_match_reference(device, rpn_directory, dataset, min_size, drops_outside):
    cfg = caffe.Config(ANCHOR_SCALES=(2, 3, 4), ANCHOR_RATIOS=(1,))
    cfg.update({"TEST.SCALES": SHORT_SIDE, "TEST.RPN_MIN_SIZE": min_size})
    cfg.update({"TEST.RPN_DROP_BOXES_RUNOFF_IMAGE": drops_outside, "TEST.RPN_POST_NMS_TOP_N": 40})
    prototxt = rpn_directory / "test.prototxt"
    example = dataset.examples[0]
    net = caffe.Net(prototxt, caffe.TEST, seed=0)
    for name in ("proposal_cls_score", "proposal_bbox_pred"):
        randomize_blobs(net.params[name], scale=0.3)
    proposer = caffe.Proposer(prototxt, net.get_weights(), cfg)
    actual_boxes, actual_scores = proposer.propose(example.image_path)

    outputs = net.forward(data=proposer.net.blobs["data"].data)
    input_size = compute_input_size(example.size)
    height, width = outputs["proposal_bbox_pred"].shape[2:]
    anchors = generate_anchors(height, width)
    limits = get_box_limits(example.size)
    boxes = decode_boxes(anchors, get_anchor_rows(net.blobs["proposal_bbox_pred"], 4))
    boxes = ((boxes - 1) * (limits - 1) / (get_box_limits(input_size) - 1) + 1).clip(1, limits)
    scores = outputs["proposal_cls_prob"][0, 1].reshape(3, height, width).transpose(1, 2, 0).ravel()
    is_valid = (get_centers_and_sizes(boxes)[1] >= min_size).all(1)
    is_valid &= is_inside(anchors, input_size) | (not drops_outside)
    indices = []
    for index in np.argsort(-scores, kind="stable"):
        if len(indices) == 40:
            break
        if is_valid[index] and not (compute_ious(boxes[[index]], boxes[indices]) > 0.7).any():
            indices.append(index)
    assert_close(actual_boxes + 1, boxes[indices], 1e-4)
    assert_close(actual_scores, scores[indices])


def test_rpn_snapshot_is_folded_and_unfolds_for_finetuning(rpn_directory, dataset, tmp_path):
    trainer = create_trainer(rpn_directory, dataset)
    (snapshot_path,) = trainer.train(4)
    net = trainer.solver.net
    means = np.tile(net.info.rpn_means, 3)
    stds = np.tile(net.info.rpn_stds, 3)
    snapshot = read_weights(snapshot_path)
    stored = {layer.name: layer.blobs for layer in snapshot.layers}["proposal_bbox_pred"]
    filters, bias = net.params["proposal_bbox_pred"]
    assert_close(stored[0], filters.data * stds[:, None, None, None])
    assert_close(stored[1], bias.data * stds + means)
    assert not snapshot.info.rpn_stds

    def propose_boxes(weights_path):
        proposer = caffe.Proposer(rpn_directory / "test.prototxt", weights_path)
        return proposer.propose(dataset.examples[0].image_path)[0]

    net.save(tmp_path / "unfolded.caffemodel")
    assert_close(propose_boxes(tmp_path / "unfolded.caffemodel"), propose_boxes(snapshot_path))
    finetuned_net = create_trainer(rpn_directory, dataset, weights=snapshot).solver.net
    assert_close(finetuned_net.params["proposal_bbox_pred"][0].data, filters.data)


def test_resumed_rpn_training_is_exact(rpn_directory, dataset):
    uninterrupted = create_trainer(rpn_directory, dataset)
    uninterrupted.train(4)
    (snapshot_path,) = create_trainer(rpn_directory, dataset).train(2)
    resumed = create_trainer(rpn_directory, dataset, resume=Checkpoint.read(snapshot_path))
    resumed.train(4)
    expected_blobs = get_param_blobs(uninterrupted.solver.net)
    for actual, expected in zip(get_param_blobs(resumed.solver.net), expected_blobs):
        np.testing.assert_array_equal(actual.data, expected.data)


def test_replayed_rpn_training_matches_cpu(cuda, rpn_directory, dataset):
    single_image = replace(dataset, examples=dataset.examples[:1])
    cpu_solver, gpu_solver = (
        create_trainer(rpn_directory, single_image, "TRAIN.SCALES", 80, device=ops).solver
        for ops in (get_cpu_ops(), cuda)
    )
    cpu_solver.step(5)
    gpu_solver.step(5)
    assert gpu_solver.smoothed_loss == pytest.approx(cpu_solver.smoothed_loss, 1e-2)
    assert {"forward", "backward"} <= set(list_captured_passes(gpu_solver.net))


def test_trainer_rejects_rpn_without_label_weights(rpn_directory, dataset):
    replace_in_file(
        rpn_directory / "train_val.prototxt", '  bottom: "labels_weights_reshape"\n', ""
    )
    with pytest.raises(caffe.CaffeError, match="MATLAB release's inputs"):
        create_trainer(rpn_directory, dataset)


def test_trainer_rejects_anchor_scales_that_contradict_rpn(rpn_directory, dataset):
    with pytest.raises(caffe.CaffeError, match=r"ANCHOR_SCALES.* make 2 anchors"):
        create_trainer(rpn_directory, dataset, "ANCHOR_SCALES", "[2, 3]")


@pytest.mark.parametrize(
    ("recipe", "file_name", "message"),
    [
        ("matlab_rpn", "train_val.prototxt", "training net"),
        ("matlab_fast_rcnn", "test.prototxt", "not an RPN"),
    ],
)
def test_proposer_rejects_other_nets(tmp_path, trained_weights, recipe, file_name, message):
    with pytest.raises(caffe.CaffeError, match=message):
        caffe.Proposer(write_recipe(tmp_path, recipe) / file_name, trained_weights)


def test_fast_rcnn_rounds_rois_and_decodes_inclusive_boxes(device, tmp_path, proposal_dataset):
    model_directory = write_recipe(tmp_path, "matlab_fast_rcnn")
    trainer = create_trainer(model_directory, proposal_dataset, "TRAIN.SCALES", SHORT_SIDE)
    (snapshot_path,) = trainer.train(2)
    rois = trainer.solver.net.blobs["rois"].data
    np.testing.assert_array_equal(rois, rois.round())
    assert set(rois[:, 0]) == {0, 1}

    example = proposal_dataset.examples[0]
    cfg = caffe.Config(DEDUP_BOXES=0)
    detector = caffe.Detector(model_directory / "test.prototxt", snapshot_path, cfg)
    _, boxes = detector.score_rois(example.image_path, example.proposals)
    blobs = detector.net.blobs
    expected_rois = (example.proposals * SHORT_SIDE / min(example.size)).round()
    assert_close(blobs["rois"].data[:, 1:], expected_rois)
    expected_boxes = decode_boxes(example.proposals + 1, blobs["bbox_pred"].data[:, 4:8])
    assert_close(boxes[:, 4:8] + 1, expected_boxes.clip(1, get_box_limits(example.size)))


def test_detector_takes_conventions_of_rpn_only_for_weights_without_metadata(
    rpn_directory, dataset, tmp_path, trained_weights
):
    (rpn_weights,) = create_trainer(rpn_directory, dataset).train(0)
    proposer = caffe.Proposer(rpn_directory / "test.prototxt", rpn_weights)
    prototxt = write_recipe(tmp_path / "head", "fast_rcnn") / "test.prototxt"
    weights = read_weights(trained_weights)

    cfg = caffe.Detector(prototxt, weights, proposer=proposer).net.cfg
    assert not cfg.MATLAB_BOXES
    np.testing.assert_array_equal(cfg.PIXEL_MEANS, caffe.Config().PIXEL_MEANS)
    cfg = caffe.Detector(prototxt, replace(weights, info=ModelInfo()), proposer=proposer).net.cfg
    assert cfg.MATLAB_BOXES
    np.testing.assert_array_equal(cfg.PIXEL_MEANS, 128)


def test_configure_keeps_default_means_of_initial_snapshot(rpn_directory, trained_weights):
    solver = SolverDefinition.read(find_solver_file(rpn_directory))
    cfg = configure(solver, caffe.TRAIN, read_weights(trained_weights))
    assert cfg.get_assigned_values()["PIXEL_MEANS"] == caffe.Config().PIXEL_MEANS.tolist()
