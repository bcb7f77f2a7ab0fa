"""Training from the weights of a detector for other classes."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.training.snapshot_files import get_folded_weights
from caffe_lite.detection.training.weights.shared_classes import order_classes_like_head
from caffe_lite.structures.class_names import COCO_CLASSES, VOC_CLASSES

from support.detectors import write_one_image_dataset
from support.nets import assert_close, get_param_blobs, randomize_blobs
from support.recipes import create_trainer, write_recipe

DATASET_CLASSES = ["aeroplane", "Dog", "gnu"]
MAX_FILLER_VALUE = 0.1
"""The heads' fillers stay below this, whereas the source's weights are standard normal."""


def make_source_net(directory, class_count, classes):
    """Return a detector with random weights that name `classes`."""
    model_directory = write_recipe(directory / "source", "end2end", class_count=class_count)
    net = caffe.Net(model_directory / "test.prototxt", caffe.TEST)
    randomize_blobs(get_param_blobs(net))
    net.info.classes = classes
    return net


def get_initial_blobs(directory, source_net, **options):
    """Return, by layer, the folded blobs of a trainer for DATASET_CLASSES before it trains."""
    dataset = write_one_image_dataset(directory / "data", DATASET_CLASSES)
    model_directory = write_recipe(directory / "model", "end2end")
    trainer = create_trainer(model_directory, dataset, weights=source_net.get_weights(), **options)
    return {layer.name: layer.blobs for layer in get_folded_weights(trainer.solver.net).layers}


@pytest.mark.parametrize(
    ("class_count", "classes", "expected_source_ids"),
    [
        (81, [], [0, 1 + COCO_CLASSES.index("airplane"), 1 + COCO_CLASSES.index("dog")]),
        (21, [], [0, 1, 12]),
        (6, ["dog", "cat", "Airplane"], [0, 3, 1]),
        (3, ["dog", "aeroplane"], [0, 2, 1]),
    ],
)
def test_trainer_copies_rows_of_shared_classes(tmp_path, class_count, classes, expected_source_ids):
    source_net = make_source_net(tmp_path, class_count, classes)
    blobs = get_initial_blobs(tmp_path, source_net)
    for name, rows_per_class in (("cls_score", 1), ("bbox_pred", 4)):
        for source_blob, blob in zip(source_net.params[name], blobs[name]):
            source_rows = source_blob.data.reshape(class_count, rows_per_class, -1)
            rows = blob.reshape(4, rows_per_class, -1)
            assert_close(rows[:3], source_rows[expected_source_ids])
            assert abs(rows[3]).max() < MAX_FILLER_VALUE
    np.testing.assert_array_equal(blobs["fc7"][0], source_net.params["fc7"][0].data)


@pytest.mark.parametrize("classes", [[], ["cat", "cow"]])
def test_trainer_requires_reinit_for_heads_without_shared_class(tmp_path, classes):
    source_net = make_source_net(tmp_path, 6, classes)
    with pytest.raises(caffe.CaffeError, match="--reinit"):
        get_initial_blobs(tmp_path, source_net)
    blobs = get_initial_blobs(tmp_path, source_net, reinit=True)
    assert abs(blobs["cls_score"][0]).max() < MAX_FILLER_VALUE


def test_order_classes_like_head_keeps_coco_indices_for_voc_spellings():
    classes = order_classes_like_head(list(COCO_CLASSES), list(VOC_CLASSES))
    renamed = {old: new for old, new in zip(COCO_CLASSES, classes, strict=True) if old != new}
    assert len(renamed) == 6
    assert (renamed["couch"], renamed["airplane"]) == ("sofa", "aeroplane")


def test_order_classes_like_head_prefers_exact_name_to_other_spelling():
    assert order_classes_like_head(["couch", "cat"], ["sofa", "couch"]) == ["couch", "sofa"]
