"""The check of users' target layers against the settings, and resuming runs that have them."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.snapshots import Checkpoint

from support import forks
from support.detectors import write_one_image_dataset
from support.recipes import create_trainer

CUSTOM_LAYERS = """
    import json
    import numpy as np
    import caffe
    from fast_rcnn.config import cfg

    def encode_boxes(boxes, gt_box):
        sizes = boxes[:, 2:] - boxes[:, :2] + 1
        gt_size = gt_box[2:4] - gt_box[:2] + 1
        shifts = gt_box[:2] + gt_size / 2 - boxes[:, :2] - sizes / 2
        return np.hstack([shifts / sizes, np.log(gt_size / sizes)])

    class Sampler(caffe.Layer):
        def get_statistics(self):
            return json.loads(self.param_str)

        def reshape(self, bottom, top):
            for blob, shape in zip(top, [(5,), (), (16,), (16,), (16,)]):
                blob.reshape(max(source.shape[0] for source in bottom), *shape)

        def forward(self, bottom, top):
            np.random.random()
            gt_boxes, rois = sorted((source.data for source in bottom), key=len)
            means, stds = self.get_statistics()
            top[2].data[:, 4:8] = (encode_boxes(rois[:, 1:], gt_boxes[0]) - means) / stds

    class ProposalTargetLayer(Sampler):
        pass

    class ConfiguredSampler(Sampler):
        def get_statistics(self):
            return cfg.TRAIN.BBOX_NORMALIZE_MEANS, cfg.TRAIN.BBOX_NORMALIZE_STDS

    class AnchorTargetLayer(caffe.Layer):
        def reshape(self, bottom, top):
            height, width = bottom[0].shape[2:]
            for blob, shape in zip(top, [(1, 3 * height, width), *[(12, height, width)] * 3]):
                blob.reshape(1, *shape)

        def forward(self, bottom, top):
            means, stds = json.loads(self.param_str)
            deltas = encode_boxes(np.array([[0, 0, 31, 31]]), bottom[1].data[0])
            top[1].data[0, :4, 0, 0] = (deltas - means) / stds
"""
ROI_LAYER = '"rpn.proposal_target_layer" layer: "ProposalTargetLayer" param_str: "num_classes: 4"'
ANCHOR_LAYER = (
    f'"rpn.anchor_target_layer" layer: "AnchorTargetLayer" param_str: "{{{forks.ANCHOR_PARAMS}}}"'
)
ROI_SETTING = "TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED"
ANCHOR_SETTING = "TRAIN.RPN_NORMALIZE_TARGETS"
DEFAULT_STDS = [0.1, 0.1, 0.2, 0.2]
UNNORMALIZED = [0, 1]
NORMALIZED = [0, DEFAULT_STDS]


@pytest.fixture
def make_trainer(write_file, tmp_path):
    write_file("custom.py", CUSTOM_LAYERS)
    dataset = write_one_image_dataset(tmp_path / "data")

    def create_with_defaults(class_name, statistics, *settings, edit=("", ""), **options):
        builtin = ANCHOR_LAYER if class_name == "AnchorTargetLayer" else ROI_LAYER
        custom = f'"custom" layer: "{class_name}" param_str: "{statistics}"'
        text = forks.make_pvanet_nets()[0]
        assert builtin in text
        assert edit[0] in text
        model = forks.write_model(tmp_path, (text.replace(builtin, custom).replace(*edit), ""))
        return create_trainer(model, dataset, *settings, **options)

    return create_with_defaults


@pytest.mark.parametrize(
    ("class_name", "statistics", "is_enabled"),
    [
        ("ProposalTargetLayer", UNNORMALIZED, False),
        ("Sampler", NORMALIZED, True),
        ("AnchorTargetLayer", UNNORMALIZED, False),
        ("AnchorTargetLayer", NORMALIZED, True),
    ],
)
def test_trainer_requires_the_setting_that_a_custom_layer_follows(
    make_trainer, class_name, statistics, is_enabled
):
    is_for_anchors = class_name == "AnchorTargetLayer"
    setting = ANCHOR_SETTING if is_for_anchors else ROI_SETTING
    with pytest.raises(caffe.CaffeError, match=f"--set {setting} {is_enabled}"):
        make_trainer(class_name, statistics, setting, str(not is_enabled))

    np.random.seed(1)
    info = make_trainer(class_name, statistics, setting, str(is_enabled)).solver.net.info
    assert np.random.random() == np.random.RandomState(1).random()
    actual_stds = info.rpn_stds if is_for_anchors else info.box_stds
    assert actual_stds == (DEFAULT_STDS if is_enabled else [])


@pytest.mark.parametrize(
    ("statistics", "message"),
    [
        ([[0, 0.1, 0, 0], DEFAULT_STDS], r"by means \[0, 0.1, 0, 0\] and stds \[0.1, 0.1, 0.2,"),
        ([0, [0.2] * 4], r"by means \[0, 0, 0, 0\] and stds \[0.2, 0.2, 0.2, 0.2\]"),
    ],
)
def test_trainer_rejects_other_means_or_stds_of_the_center(make_trainer, statistics, message):
    with pytest.raises(caffe.CaffeError, match=message):
        make_trainer("Sampler", statistics, ROI_SETTING, "True")


def test_trainer_measures_a_layer_with_reordered_bottoms(make_trainer):
    edit = 'bottom: "proposals" bottom: "gt_boxes"', 'bottom: "gt_boxes" bottom: "proposals"'
    with pytest.raises(caffe.CaffeError, match=r"stds \[0.1, 0.1, 0.2, 0.2\]"):
        make_trainer("Sampler", NORMALIZED, edit=edit)


def test_trainer_accepts_an_allowed_mismatch(make_trainer):
    trainer = make_trainer("Sampler", NORMALIZED, "TRAIN.ALLOW_TARGET_MISMATCH", "True")
    assert trainer.solver.net.info.box_stds == []


def test_trainer_requires_a_stated_setting_for_a_layer_that_fails_on_the_probe(make_trainer):
    with pytest.raises(caffe.CaffeError, match="could not be measured"):
        make_trainer("ProposalTargetLayer", "not JSON")
    trainer = make_trainer("ProposalTargetLayer", "not JSON", ROI_SETTING, "False")
    assert trainer.solver.net.info.box_stds == []


def get_regressor_weights(trainer):
    return trainer.solver.net.params["bbox_pred"][0].data


def test_resume_keeps_the_regressor_of_a_layer_that_ignores_the_settings(make_trainer):
    stopped = make_trainer("Sampler", NORMALIZED, "TRAIN.ALLOW_TARGET_MISMATCH", "True")
    resume = Checkpoint.read(stopped.train(0)[-1])
    resumed = make_trainer("Sampler", NORMALIZED, ROI_SETTING, "True", resume=resume)
    np.testing.assert_array_equal(get_regressor_weights(resumed), get_regressor_weights(stopped))


def test_resume_converts_the_regressor_of_a_layer_that_follows_the_settings(make_trainer):
    stopped = make_trainer("ConfiguredSampler", "", ROI_SETTING, "True")
    resume = Checkpoint.read(stopped.train(0)[-1])
    settings = ROI_SETTING, "True", "TRAIN.BBOX_NORMALIZE_STDS", "[0.2, 0.2, 0.4, 0.4]"
    resumed = make_trainer("ConfiguredSampler", "", *settings, resume=resume)
    expected = get_regressor_weights(stopped) / 2
    np.testing.assert_allclose(get_regressor_weights(resumed), expected, rtol=1e-6)
