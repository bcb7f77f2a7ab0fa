"""Training and detection with R-FCN."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.architectures.implied_settings import HYPERPARAMETER_KEYS
from caffe_lite.detection.recipe import configure
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.weights import read_weights
from caffe_lite.structures.boxes import clip_boxes, compute_ious, decode_boxes, encode_boxes

from support import forks
from support.nets import (
    assert_close,
    format_inputs,
    format_layer,
    format_python_layer,
    get_param_blobs,
    make_net,
)
from support.recipes import create_trainer

MEANS = np.array([0.01, -0.02, 0.03, 0.04])
STDS = np.array([0.1, 0.1, 0.2, 0.2])
NONZERO_MEANS = "TRAIN.BBOX_NORMALIZE_MEANS", str(MEANS.tolist())
IMAGE = np.random.default_rng(0).integers(0, 256, (90, 131, 3), np.uint8)


def write_rfcn(directory, **options):
    return forks.write_model(directory, forks.make_rfcn_nets(**options))


def assert_params_close(actual_net, expected_net, tolerance=2e-5):
    pairs = zip(get_param_blobs(actual_net), get_param_blobs(expected_net), strict=True)
    for actual, expected in pairs:
        assert_close(actual.data, expected.data, tolerance)


@pytest.mark.parametrize(
    ("has_ohem", "yaml_text", "expected"),
    [
        (False, "", [0.1, False, 6000, 300]),
        (False, "TRAIN: {BATCH_SIZE: 64}", [0.1, False, 6000, 300]),
        (True, "TRAIN: {SCALES: [300]}", [0, True, 6000, 300]),
        (True, "TRAIN: {HAS_RPN: True, BG_THRESH_LO: 0}", [0, False, 12000, 2000]),
    ],
)
def test_configure_implies_hyperparameters_of_py_rfcn(write_file, has_ohem, yaml_text, expected):
    text = forks.make_rfcn_nets()[0]
    if not has_ohem:
        text = text[: text.index('layer { name: "t1"')]
        text += format_layer("SoftmaxWithLoss", "cls_score labels", "loss")
        text += format_layer("SmoothL1Loss", "bbox_pred targets inside outside", "box_loss")
    definition = NetDefinition.read(write_file("train.prototxt", text))
    cfg = configure(definition, caffe.TRAIN, cfg_file=write_file("cfg.yml", yaml_text))
    assert [cfg.to_flat_dict()[key] for key in HYPERPARAMETER_KEYS] == expected


@pytest.mark.parametrize(
    ("box_class_count", "key", "value", "message"),
    [
        (2, "TRAIN.HAS_ATTRIBUTES", "True", "no attributes"),
        (2, "TRAIN.AGNOSTIC", "False", "num_output: 72 -> 144"),
        (4, "TRAIN.AGNOSTIC", "True", "output_dim: 16 -> 8"),
    ],
)
def test_trainer_rejects_unsupported_setting(
    tmp_path, dataset, box_class_count, key, value, message
):
    with pytest.raises(caffe.CaffeError, match=message):
        create_trainer(write_rfcn(tmp_path, box_class_count=box_class_count), dataset, key, value)


def test_class_count_error_omits_agnostic_regressor(tmp_path, dataset):
    with pytest.raises(caffe.CaffeError, match="scores only 3") as error_info:
        create_trainer(write_rfcn(tmp_path, class_count=3), dataset)
    changes = [line.rsplit("layer ", 1)[1] for line in str(error_info.value).splitlines()[1:]]
    head_changes = ["'rfcn_cls': num_output: 27 -> 36", "'cls_bins': output_dim: 3 -> 4"]
    assert changes == ["'data': 'num_classes': 3 -> 4", *head_changes, *head_changes]


def test_proposal_target_layer_gives_agnostic_targets_for_every_roi(device):
    text = format_inputs(proposals=(200, 5), gt_boxes=(2, 5)) + format_python_layer(
        "rpn.proposal_target_layer.ProposalTargetLayer",
        "proposals gt_boxes",
        f"rois labels {forks.BOX_TOPS}",
        "num_classes: 2",
    )
    gt_boxes = np.array([[10, 10, 40, 50, 7], [30, 20, 80, 60, 3]], np.float32)
    boxes = np.tile(gt_boxes[:, :4], (100, 1)) + np.random.default_rng(0).normal(0, 4, (200, 4))
    inputs = {"proposals": np.pad(boxes, ((0, 0), (1, 0))), "gt_boxes": gt_boxes}
    with pytest.raises(caffe.CaffeError, match=r"set TRAIN\.AGNOSTIC"):
        make_net(text).forward(**inputs)

    caffe.cfg_from_list(["TRAIN.AGNOSTIC", 1, "TRAIN.BATCH_SIZE", -1, "TRAIN.BG_THRESH_LO", 0])
    outputs = make_net(text).forward(**inputs)
    rois = outputs["rois"][:, 1:]
    assert len(np.unique(rois, axis=0)) == len(rois) == 202
    ious = compute_ious(rois, gt_boxes[:, :4])
    matched_gt = gt_boxes[ious.argmax(1)]
    is_foreground = ious.max(1, keepdims=True) >= 0.5
    assert 128 < is_foreground.sum() < 202
    assert_close(outputs["labels"], matched_gt[:, 4] * is_foreground[:, 0])
    foreground_values = {"targets": encode_boxes(rois, matched_gt[:, :4]), "inside": np.ones(4)}
    for name, values in foreground_values.items():
        assert_close(outputs[name], np.pad(values * is_foreground, ((0, 0), (4, 0))))


def test_snapshot_is_folded_and_unfolds_for_finetuning_and_resuming(device, tmp_path, dataset):
    model_directory = write_rfcn(tmp_path)
    trainer = create_trainer(model_directory, dataset, *NONZERO_MEANS)
    snapshot_path = trainer.train(2)[-1]
    net = trainer.solver.net
    assert net.cfg.TRAIN.AGNOSTIC
    assert net.cfg.TRAIN.BATCH_SIZE == -1

    snapshot = read_weights(snapshot_path)
    stored = {layer.name: layer.blobs for layer in snapshot.layers}
    means = np.repeat(np.tile(MEANS, 2), forks.GROUP_SIZE**2)
    stds = np.repeat(np.tile(STDS, 2), forks.GROUP_SIZE**2)
    filters, bias = net.params["rfcn_bbox"]
    assert_close(stored["rfcn_bbox"][0], filters.data * stds[:, None, None, None])
    assert_close(stored["rfcn_bbox"][1], bias.data * stds + means)
    assert_close(stored["rpn_deltas"][1], net.params["rpn_deltas"][1].data * np.tile(STDS, 3))

    finetuned = create_trainer(model_directory, dataset, *NONZERO_MEANS, weights=snapshot)
    assert_params_close(finetuned.solver.net, net)
    checkpoint = Checkpoint.read(snapshot_path)
    resumed = create_trainer(model_directory, dataset, *NONZERO_MEANS, resume=checkpoint)
    trainer.solver.step(1)
    resumed.solver.step(1)
    assert_params_close(resumed.solver.net, net, 1e-6)


@pytest.mark.parametrize("box_class_count", [2, 4])
def test_detector_decodes_agnostic_and_per_class_deltas(device, tmp_path, dataset, box_class_count):
    model_directory = write_rfcn(tmp_path, box_class_count=box_class_count)
    snapshot_path = create_trainer(model_directory, dataset, *NONZERO_MEANS).train(0)[-1]
    detector = caffe.Detector(model_directory / "test.prototxt", snapshot_path)
    scores, boxes = detector.score_rois(IMAGE)
    rois = detector.net.blobs["rois"].data
    deltas = detector.net.blobs["bbox_pred"].data.reshape(len(rois), -1, 4)
    deltas = deltas[:, np.minimum(range(4), box_class_count - 1)]
    expected_boxes = clip_boxes(decode_boxes(rois[:, None, 1:] * 0.9, deltas), 90, 131)
    assert_close(boxes, expected_boxes.reshape(-1, 16))

    detections = detector.detect(IMAGE)
    assert {detection.class_id for detection in detections} == {1, 2, 3}
    for detection in detections:
        assert_close(np.array(detection.box), expected_boxes[detection.roi, detection.class_id])
        assert detection.score == pytest.approx(scores[detection.roi, detection.class_id])

    caffe.cfg_from_list(["TEST.AGNOSTIC", box_class_count != 2])
    with pytest.raises(caffe.CaffeError, match=r"TEST\.AGNOSTIC"):
        caffe.Detector(model_directory / "test.prototxt", snapshot_path)


def test_finetuning_keeps_position_sensitive_rows_of_shared_classes(tmp_path, dataset):
    source_directory = write_rfcn(tmp_path / "source", box_class_count=5, class_count=5)
    source = create_trainer(source_directory, dataset, *NONZERO_MEANS)
    weights = read_weights(source.train(1)[-1])
    target_directory = write_rfcn(tmp_path / "target", box_class_count=4)
    net = create_trainer(target_directory, dataset, *NONZERO_MEANS, weights=weights).solver.net
    for name in ("rfcn_cls", "rfcn_bbox"):
        for actual, expected in zip(net.params[name], source.solver.net.params[name]):
            assert_close(actual.data, expected.data[: len(actual.data)], 1e-4)
