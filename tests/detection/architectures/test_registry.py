"""Selection of a net's architecture, and registration of a new one."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.architectures import registry
from caffe_lite.detection.architectures.faster_rcnn import FasterRcnn
from caffe_lite.proto.nets import NetDefinition

from support import forks
from support.paths import REPOSITORY_ROOT


@pytest.mark.parametrize(
    ("make_nets", "expected"),
    [
        (forks.make_pvanet_nets, "faster_rcnn"),
        (forks.make_ohem_nets, "fast_rcnn"),
        (forks.make_rfcn_nets, "rfcn"),
    ],
)
@pytest.mark.parametrize(("name", "phase"), [("train", caffe.TRAIN), ("test", caffe.TEST)])
def test_identify_architecture_recognizes_nets(tmp_path, make_nets, expected, name, phase):
    definition = NetDefinition.read(forks.write_model(tmp_path, make_nets()) / f"{name}.prototxt")
    assert registry.identify_architecture(definition, phase).name == expected


def test_identify_architecture_recognizes_matlab_net_with_and_without_added_layers():
    path = REPOSITORY_ROOT / "models/rpn_prototxts/VGG16/train_val.prototxt"
    definition = NetDefinition.read(path)
    completed = registry.complete_training_net(definition)
    assert len(completed.message.layer) == len(definition.message.layer) + 2
    assert registry.identify_architecture(definition, caffe.TRAIN).name == "matlab"
    assert registry.identify_architecture(completed, caffe.TRAIN).name == "matlab"


class UnrefinedRcnn(FasterRcnn):
    """An architecture that differs in its settings, its preprocessing and its outputs."""

    name = "unrefined"

    def matches_net(self, outline):
        return outline.has_any("Deconvolution")

    def get_implied_settings(self, outline):
        return super().get_implied_settings(outline) | {"TEST.SCALES": [64]}

    def make_im_info(self, scaling, length):
        return np.float32([[*scaling.input_size, 0.5, 0.5]])

    def find_detector_blobs(self, graph):
        return super().find_detector_blobs(graph)._replace(deltas=None)


def test_detector_uses_newly_registered_architecture(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "ARCHITECTURES", [UnrefinedRcnn(), *registry.ARCHITECTURES])
    path = forks.write_model(tmp_path, forks.make_pvanet_nets()) / "test.prototxt"
    net = caffe.Net(path, caffe.TEST, seed=0)
    net.params["bbox_pred"][1].data[...] = 1
    detector = caffe.Detector(path, net.get_weights())
    _, boxes = detector.score_rois(np.zeros((64, 64, 3), np.uint8))

    assert detector.spec.architecture.name == "unrefined"
    assert detector.net.blobs["im_info"].data.tolist() == [[64, 64, 0.5, 0.5]]
    np.testing.assert_array_equal(boxes[:, 4:8], detector.net.blobs["rois"].data[:, 1:])
