"""Training and detection with Fast R-CNN, on given proposals."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.backends import get_cpu_ops
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.training.data_loader import DataLoader
from caffe_lite.proto.weights import read_weights
from caffe_lite.structures.boxes import compute_ious, encode_boxes, flip_boxes

from support import forks
from support.detectors import format_voc_object, write_voc
from support.nets import assert_close, format_layer, get_param_blobs, list_captured_passes
from support.recipes import create_trainer, replace_in_file, write_recipe

IMAGE = np.random.default_rng(0).integers(0, 256, (100, 150, 3), np.uint8)
BOX_TOP_NAMES = ("bbox_targets", "bbox_inside_weights", "bbox_outside_weights")


@pytest.fixture
def model_directory(tmp_path):
    return write_recipe(tmp_path / "model", "fast_rcnn")


class LabeledBoxes(NamedTuple):
    """An image's objects and then its proposals, each matched with its closest object."""

    boxes: np.ndarray
    ious: np.ndarray
    labels: np.ndarray
    deltas: np.ndarray


def label_boxes(example, flipped, classes):
    gt_boxes = example.objects.boxes
    boxes = np.vstack([gt_boxes, example.proposals])
    if flipped:
        gt_boxes = flip_boxes(gt_boxes, example.size[1])
        boxes = flip_boxes(boxes, example.size[1])
    ious = compute_ious(boxes, gt_boxes)
    gt_indices = ious.argmax(1)
    labels = example.objects.get_class_ids(classes)[gt_indices]
    return LabeledBoxes(boxes, ious.max(1), labels, encode_boxes(boxes, gt_boxes[gt_indices]))


def compute_delta_statistics(dataset, min_iou=0.5):
    """Return the (3, 4) means and (3, 4) stds of the three object classes' deltas."""
    per_image = [
        label_boxes(example, flipped, dataset.classes)
        for example in dataset.examples
        for flipped in (False, True)
    ]
    _, ious, labels, deltas = map(np.concatenate, zip(*per_image))
    per_class = [deltas[(ious >= min_iou) & (labels == class_id)] for class_id in (1, 2, 3)]
    means = np.array([class_deltas.mean(0) for class_deltas in per_class])
    return means, np.array([class_deltas.std(0) for class_deltas in per_class])


def read_stored_blobs(path):
    return {layer.name: layer.blobs for layer in read_weights(path).layers}


def get_internal_blob(trainer, name):
    """Return a blob's data. A trainer's net omits blobs that share memory from `net.blobs`."""
    return trainer.solver.net._executor.blobs[name].data


@pytest.mark.parametrize("min_iou", [0.5, 0.3])
def test_data_layer_samples_and_labels_rois_per_image(
    device, model_directory, proposal_dataset, min_iou
):
    overrides = "TRAIN.BBOX_THRESH", min_iou, "TRAIN.SCALES", [100, 130], "TRAIN.BATCH_SIZE", 32
    trainer = create_trainer(model_directory, proposal_dataset, *overrides)
    net = trainer.solver.net
    means, stds = compute_delta_statistics(proposal_dataset, min_iou)
    assert_close(np.reshape(net.info.box_stds, (4, 4))[1:], stds)
    for pass_index in range(3):
        net.forward(end="data")
        blobs = {name: net.blobs[name].data for name in net.layers[0].spec.top}
        for image_index, sample in enumerate(trainer.data_loader.get_pass_samples(pass_index)):
            scale = sample.short_side / min(sample.example.size)
            height, width = (round(length * scale) for length in sample.example.size)
            image = blobs["data"][image_index]
            assert image[:, height - 1, width - 1].any()
            assert not image[:, height:].any()
            assert not image[:, :, width:].any()

            candidates = label_boxes(sample.example, sample.flipped, proposal_dataset.classes)
            rows = np.flatnonzero(blobs["rois"][:, 0] == image_index)
            distances = abs(blobs["rois"][rows, None, 1:] - candidates.boxes * scale).max(2)
            indices = distances.argmin(1)
            assert distances.min(1).max() < 1e-3
            assert len(set(indices)) == len(rows)

            _, ious, labels, deltas = (values[indices] for values in candidates)
            background_count = ((candidates.ious >= 0.1) & (candidates.ious < 0.5)).sum()
            assert len(rows) == min(16, 4 + background_count)
            assert (ious[:4] >= 0.5).all()
            assert (ious[4:] >= 0.1).all()
            assert blobs["labels"][rows].tolist() == [*labels[:4], *[0] * (len(rows) - 4)]

            targets = np.zeros((len(rows), 4, 4))
            weights = np.zeros((len(rows), 4, 4))
            for row in np.flatnonzero(ious >= min_iou):
                label = labels[row]
                targets[row, label] = (deltas[row] - means[label - 1]) / stds[label - 1]
                weights[row, label] = 1
            for name, expected in zip(BOX_TOP_NAMES, (targets, weights, weights)):
                assert_close(blobs[name][rows], expected.reshape(-1, 16), 1e-4)


def test_snapshot_folds_statistics_per_class(device, model_directory, proposal_dataset, tmp_path):
    trainer = create_trainer(model_directory, proposal_dataset)
    (snapshot_path,) = trainer.train(2)
    net = trainer.solver.net
    means, stds = map(np.ravel, compute_delta_statistics(proposal_dataset))
    stored_weights, stored_bias = read_stored_blobs(snapshot_path)["bbox_pred"]
    weights, bias = net.params["bbox_pred"]
    assert_close(stored_weights[4:], weights.data[4:] * stds[:, None])
    assert_close(stored_bias[4:], bias.data[4:] * stds + means)

    def predict_boxes(weights_path):
        example = proposal_dataset.examples[0]
        detector = caffe.Detector(model_directory / "test.prototxt", weights_path)
        return detector.score_rois(example.image_path, example.proposals)[1]

    net.save(tmp_path / "unfolded.caffemodel")
    assert_close(predict_boxes(tmp_path / "unfolded.caffemodel"), predict_boxes(snapshot_path))


@pytest.mark.parametrize(
    ("overrides", "expected_stds"),
    [
        (("TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED", True), [0.1, 0.1, 0.2, 0.2]),
        (("TRAIN.BBOX_NORMALIZE_TARGETS", False), []),
        (("TRAIN.PROPOSAL_METHOD", "gt"), [0.1, 0.1, 0.2, 0.2] * 4),  # All deltas are 0.
    ],
)
def test_trainer_records_statistics_that_are_not_measured(
    model_directory, dataset, proposal_dataset, overrides, expected_stds
):
    training_set = dataset if "gt" in overrides else proposal_dataset
    trainer = create_trainer(model_directory, training_set, *overrides)
    trainer.train(1)
    assert trainer.solver.net.info.box_stds == expected_stds


@pytest.mark.parametrize(("batch_size", "is_grouped"), [(2, True), (3, True), (2, False)])
def test_data_loader_groups_images_by_aspect_ratio(tmp_path, batch_size, is_grouped):
    annotations = dict.fromkeys(map(str, range(25)), format_voc_object("cat", (11, 11, 40, 40)))
    dataset = open_directory_split(write_voc(tmp_path, annotations), "trainval")
    for example in dataset.examples[:11]:
        example.size = example.size[::-1]
    cfg = caffe.Config()
    cfg.update({"TRAIN.IMS_PER_BATCH": batch_size, "TRAIN.ASPECT_GROUPING": is_grouped})
    loader = DataLoader(dataset, ["cat"], cfg, 0, has_proposals=True)
    pass_count = -(-50 // batch_size)

    epoch_orders = []
    for start in (0, pass_count):
        batches = [loader.get_pass_samples(start + index) for index in range(pass_count)]
        samples = [sample for batch in batches for sample in batch]
        assert len({(sample.example.id, sample.flipped) for sample in samples}) == 50
        mixed_count = sum(len({sample.example.size for sample in batch}) > 1 for batch in batches)
        assert mixed_count <= 1 if is_grouped else mixed_count > 5
        sizes = [batch[0].example.size for batch in batches]
        assert sum(previous != current for previous, current in pairwise(sizes)) > 3
        epoch_orders.append([batch[0].example.id for batch in batches])
    assert epoch_orders[0] != epoch_orders[1]


def test_data_loader_drops_proposals_on_crowd(tmp_path):
    objects = format_voc_object("cat", (1, 1, 10, 10))
    objects += format_voc_object("cat", (41, 1, 80, 60), difficult=1)
    dataset = open_directory_split(write_voc(tmp_path, {"a": objects}), "trainval")
    (example,) = dataset.examples
    example.proposals = np.float32([[50, 5, 59, 14], [38, 5, 47, 14], [36, 5, 45, 14]])
    cfg = caffe.Config()
    cfg.TRAIN.USE_FLIPPED = False

    def load_proposals():
        return DataLoader(dataset, ["cat"], cfg, 0, has_proposals=True)(0).proposals.tolist()

    assert len(load_proposals()) == 3
    example.objects.crowd[1] = True
    assert load_proposals() == [[36, 5, 45, 14]]


def test_resumed_training_is_exact_and_keeps_statistics(model_directory, proposal_dataset, caplog):
    uninterrupted = create_trainer(model_directory, proposal_dataset)
    uninterrupted.train(6)
    expected_net = uninterrupted.solver.net
    snapshot_path = create_trainer(model_directory, proposal_dataset).train(3)[-1]
    resumed = create_trainer(
        model_directory, proposal_dataset, resume=Checkpoint.read(snapshot_path)
    )
    resumed.train(6)
    for actual, expected in zip(get_param_blobs(resumed.solver.net), get_param_blobs(expected_net)):
        np.testing.assert_array_equal(actual.data, expected.data)

    examples = [
        replace(example, proposals=example.proposals[::2]) for example in proposal_dataset.examples
    ]
    changed_dataset = replace(proposal_dataset, examples=examples)
    resumed = create_trainer(
        model_directory, changed_dataset, resume=Checkpoint.read(snapshot_path)
    )
    assert resumed.solver.net.info.box_stds == expected_net.info.box_stds
    assert "the images or boxes differ" in caplog.text


def test_replayed_training_matches_cpu(cuda, model_directory, proposal_dataset):
    single_image = replace(proposal_dataset, examples=proposal_dataset.examples[:1])
    overrides = "TRAIN.SCALES", [64], "TRAIN.BATCH_SIZE", 100
    cpu_solver, gpu_solver = (
        create_trainer(model_directory, single_image, *overrides, device=ops).solver
        for ops in (get_cpu_ops(), cuda)
    )
    cpu_solver.step(5)
    gpu_solver.step(5)
    assert gpu_solver.smoothed_loss == pytest.approx(cpu_solver.smoothed_loss, 1e-2)
    assert len(gpu_solver.net.blobs["rois"].data) < 100
    assert {"forward", "backward"} <= set(list_captured_passes(gpu_solver.net))


def test_image_without_objects_gives_background_rois(model_directory, tmp_path):
    annotations = {"a": format_voc_object("cat", (5, 5, 40, 40)), "b": ""}
    dataset = open_directory_split(write_voc(tmp_path / "data", annotations), "trainval")
    dataset.examples[0].proposals = np.empty((0, 4), np.float32)
    dataset.examples[1].proposals = np.float32([[1, 1, 30, 30], [9, 9, 50, 50]])
    overrides = "TRAIN.USE_EMPTY_IMAGES", True, "TRAIN.USE_FLIPPED", False
    net = create_trainer(model_directory, dataset, *overrides).solver.net
    net.forward()
    assert sorted(net.blobs["labels"].data) == [0, 0, 1]


def test_net_without_box_regressor_trains(model_directory, proposal_dataset):
    path = model_directory / "train.prototxt"
    text = path.read_text()
    for name in ("bbox_pred", "loss_bbox"):
        start = text.index(f'layer {{\n  name: "{name}"')
        text = text[:start] + text[start:].partition("\n}\n")[2]
    path.write_text(text)
    for name in BOX_TOP_NAMES:
        replace_in_file(path, f'  top: "{name}"\n', "")
    (snapshot_path,) = create_trainer(model_directory, proposal_dataset).train(1)
    assert read_weights(snapshot_path).info.box_form is None


def test_net_with_agnostic_regressor_trains(tmp_path, proposal_dataset):
    rfcn_layers = forks.make_rfcn_nets()[0].splitlines(keepends=True)
    rpn_start, head_start = (
        next(index for index, line in enumerate(rfcn_layers) if name in line)
        for name in ("rpn_score", "rfcn_cls")
    )
    data_layer = forks.make_ohem_nets()[0].splitlines(keepends=True)[0]
    text = "".join([data_layer, *rfcn_layers[1:rpn_start], *rfcn_layers[head_start:]])
    trainer = create_trainer(forks.write_model(tmp_path, (text, "")), proposal_dataset)
    trainer.train(1)
    labels = get_internal_blob(trainer, "labels")
    assert len(labels) > 120
    assert labels.max() > 1
    assert_close(get_internal_blob(trainer, "inside"), np.outer(labels > 0, [0] * 4 + [1] * 4))
    assert len(trainer.solver.net.info.box_stds) == 8


def test_ohem_scores_every_roi_and_folds_both_heads(device, tmp_path, proposal_dataset):
    model_directory = forks.write_model(tmp_path, forks.make_ohem_nets())
    trainer = create_trainer(model_directory, proposal_dataset, "TRAIN.BATCH_SIZE", "16")
    snapshot_path = trainer.train(2)[-1]
    examples = [sample.example for sample in trainer.data_loader.get_pass_samples(1)]
    roi_count = sum(len(example.proposals) + len(example.objects.boxes) for example in examples)
    assert len(get_internal_blob(trainer, "rois")) == roi_count
    assert len(get_internal_blob(trainer, "hard")) == 16

    stored = read_stored_blobs(snapshot_path)
    info = trainer.solver.net.info
    bias = trainer.solver.net.params["bbox_pred"][1].data
    for name in ("bbox_pred", "bbox_pred_readonly"):
        assert_close(stored[name][1], bias * info.box_stds + info.box_means)
    finetuned = create_trainer(
        model_directory, proposal_dataset, weights=read_weights(snapshot_path)
    )
    assert_close(finetuned.solver.net.params["bbox_pred_readonly"][1].data, bias, 1e-4)
    detector = caffe.Detector(model_directory / "test.prototxt", snapshot_path)
    assert detector.detect(IMAGE, proposals=[[5, 5, 60, 50]])


def test_detector_assigns_each_roi_to_pyramid_level_closest_to_224_pixels(
    device, model_directory, trained_weights
):
    def create_detector(*scales):
        cfg = caffe.Config()
        cfg.update({"TEST.SCALES": scales, "TEST.MAX_SIZE": 1000})
        return caffe.Detector(model_directory / "test.prototxt", trained_weights, cfg)

    proposals = np.float32([[0, 0, 149, 99], [20, 20, 49, 49], [10, 5, 109, 84], [20, 20, 49, 49]])
    detector = create_detector(180, 250, 320)
    scores, boxes = detector.score_rois(IMAGE, proposals)
    assert detector.net.blobs["data"].shape == (3, 3, 320, 480)
    expected_rois = np.column_stack([[0, 1, 2], proposals[[0, 2, 1]] * [[1.8], [2.5], [3.2]]])
    assert_close(detector.net.blobs["rois"].data, expected_rois)
    # The first proposal touches its level's padding, so a single scale gives other features.
    for rows, short_side in (([1, 3], 320), ([2], 250)):
        expected_scores, expected_boxes = create_detector(short_side).score_rois(
            IMAGE, proposals[rows]
        )
        assert_close(scores[rows], expected_scores, 1e-3)
        assert_close(boxes[rows], expected_boxes, 1e-3)


@pytest.mark.parametrize(("pooling", "roi_count"), [("ROIPooling", 2), ("ROIAlign", 3)])
def test_detector_merges_only_rois_that_pooling_cannot_distinguish(
    tmp_path, trained_weights, pooling, roi_count
):
    weights = read_weights(trained_weights)
    weights.info.geometry = {}
    prototxt = write_recipe(tmp_path, "fast_rcnn", pooling=pooling) / "test.prototxt"
    detector = caffe.Detector(prototxt, weights)
    image = np.zeros((160, 160, 3), np.uint8)
    scores, _ = detector.score_rois(image, [[16, 16, 64, 64], [17, 17, 65, 63], [22, 16, 64, 64]])
    assert len(scores) == 3
    assert len(detector.net.blobs["rois"].data) == roi_count
    assert detector.detect(image, proposals=np.empty((0, 4))) == []


def test_detector_finds_features_when_rois_come_from_input_layer(model_directory, trained_weights):
    prototxt = model_directory / "test.prototxt"
    input_layer = format_layer("Input", "", "rois", "input_param { shape { dim: 1 dim: 5 } }")
    replace_in_file(prototxt, 'input: "rois"\ninput_shape { dim: 1 dim: 5 }', input_layer)
    assert caffe.Detector(prototxt, trained_weights, features=["fc7"]).features == {"fc7": (128,)}
