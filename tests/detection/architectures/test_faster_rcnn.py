"""Variants of Faster R-CNN: PVANet, and users' layers with the class names of built-in ones."""

import cv2
import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.proto.weights import read_weights

from support import forks
from support.nets import assert_close
from support.recipes import create_trainer

IMAGE = np.random.default_rng(0).integers(0, 256, (90, 131, 3), np.uint8)
CONSTANT_LAYERS_SOURCE = """
    import caffe

    ROIS = [[0, 8, 8, 40, 40], [0, 30, 20, 90, 70]]

    class ConstantLayer(caffe.Layer):
        def reshape(self, bottom, top):
            for blob, shape in zip(top, self.get_shapes(bottom)):
                blob.reshape(*shape)

        def forward(self, bottom, top):
            for blob in top:
                blob.data[...] = ROIS if blob.data.shape == (2, 5) else 1

        def backward(self, top, propagate_down, bottom):
            pass

    class ProposalLayer(ConstantLayer):
        def get_shapes(self, bottom):
            return [(2, 5)]

    class ProposalTargetLayer(ConstantLayer):
        def get_shapes(self, bottom):
            return [(2, 5), (2,), *[(2, 8)] * 3]

    class AnchorTargetLayer(ConstantLayer):
        def get_shapes(self, bottom):
            height, width = bottom[0].data.shape[2:]
            return [(1, 1, 3 * height, width), *[(1, 12, height, width)] * 3]

    class RoIDataLayer(ConstantLayer):
        def get_shapes(self, bottom):
            return [(1, 3, 64, 64), (1, 3), (1, 5)]
"""


@pytest.fixture
def write_model_with_custom_layers(write_file, tmp_path):
    """A function that writes a model whose layers of the named modules are the user's."""
    write_file("constant_layers.py", CONSTANT_LAYERS_SOURCE)

    def write_model(*modules):
        nets = forks.make_rfcn_nets()
        for module in modules:
            nets = [text.replace(module, "constant_layers") for text in nets]
        return forks.write_model(tmp_path, nets)

    return write_model


@pytest.mark.parametrize("is_normalized", [False, True])
def test_custom_rpn_layers_train_and_detect(
    device, write_model_with_custom_layers, dataset, is_normalized
):
    model_directory = write_model_with_custom_layers(
        "rpn.proposal_layer", "rpn.proposal_target_layer", "rpn.anchor_target_layer"
    )
    overrides = ["TRAIN.BBOX_NORMALIZE_TARGETS_PRECOMPUTED", "True"] if is_normalized else []
    trainer = create_trainer(model_directory, dataset, *overrides)
    snapshot_path = trainer.train(1)[-1]
    stored = {layer.name: layer.blobs for layer in read_weights(snapshot_path).layers}
    for name, std in (("rfcn_bbox", 0.2 if is_normalized else 1), ("rpn_deltas", 1)):
        last_bias = stored[name][1][-1]
        assert last_bias != 0
        assert_close(last_bias, std * trainer.solver.net.params[name][1].data[-1])

    prototxt = model_directory / "test.prototxt"
    detector = caffe.Detector(prototxt, snapshot_path, features=["cls_bins"])
    detections = detector.detect(np.zeros((100, 120, 3), np.uint8))
    assert {detection.roi for detection in detections} == {0, 1}
    assert detections[0].features["cls_bins"].shape == (4, 3, 3)


def test_trainer_rejects_dataset_for_custom_data_layer(write_model_with_custom_layers, dataset):
    with pytest.raises(caffe.CaffeError, match=r"train.prototxt:1: .* takes no dataset"):
        create_trainer(write_model_with_custom_layers("roi_data_layer.layer"), dataset)


def test_trainer_rejects_use_ohem_without_ohem_layer(tmp_path, dataset):
    model_directory = forks.write_model(tmp_path, forks.make_pvanet_nets())
    with pytest.raises(caffe.CaffeError, match="needs an OHEMDataLayer"):
        create_trainer(model_directory, dataset, "TRAIN.USE_OHEM", "True")


def test_pvanet_resizes_images_to_multiple_of_upsampled_stride(device, tmp_path, dataset):
    model_directory = forks.write_model(tmp_path, forks.make_pvanet_nets())
    overrides = "PIXEL_STDS", "[2, 4, 8]", "TRAIN.USE_FLIPPED", "False"
    trainer = create_trainer(model_directory, dataset, *overrides)
    model = model_directory / "test.prototxt", trainer.train(1)[-1]
    example = trainer.data_loader.get_sample(0).example
    sample = trainer.data_loader(0)
    input_size = np.array(example.size) * 100 / min(example.size) // 16 * 16
    assert sample.data.resized_size == tuple(input_size)
    box_factors = np.tile((input_size / example.size)[::-1], 2)
    assert_close(sample.gt_boxes[:, :4], example.objects.boxes * box_factors)

    detector = caffe.Detector(*model)
    detector.net.cfg.TEST.BBOX_REG = False
    _, boxes = detector.score_rois(IMAGE)
    blobs = detector.net.blobs
    box_factors = np.array([144 / 131, 96 / 90] * 2)
    normalized = ((IMAGE - caffe.cfg.PIXEL_MEANS) / [2, 4, 8]).astype(np.float32)
    assert_close(blobs["data"].data[0], cv2.resize(normalized, (144, 96)).transpose(2, 0, 1), 1e-4)
    assert_close(blobs["im_info"].data[0], np.array([96, 144, *box_factors[1:3]]))
    assert_close(boxes[:, :4], blobs["rois"].data[:, 1:] / box_factors)
    assert_close(caffe.Proposer(*model).propose(IMAGE)[0], boxes[:, :4])
