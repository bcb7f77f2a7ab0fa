"""Tests of the inference of class names for a net that stores none."""

import pytest

from caffe_lite import CaffeError
from caffe_lite.evaluation.class_order_check import check_shared_classes, infer_class_names
from caffe_lite.structures.class_names import VOC_CLASSES
from caffe_lite.structures.detections import Detection

from support.evaluations import LEFT_BOX, LOWER_BOX, RIGHT_BOX, make_dataset


def infer_from_boxes(boxes, names=("bolt", "nut")):
    """Infer names for a net whose outputs each detect one of `boxes` in an image of two objects."""
    dataset = make_dataset({"a.jpg": list(zip(names, [LEFT_BOX, RIGHT_BOX]))})
    detections = [Detection("", class_id, 0.9, box) for class_id, box in enumerate(boxes, 1)]
    return infer_class_names(dataset, len(boxes), lambda examples: [detections], "weights")


def test_infer_class_names_returns_dataset_order_if_detections_confirm_it():
    assert infer_from_boxes([LEFT_BOX, RIGHT_BOX]) == ["bolt", "nut"]


def test_infer_class_names_reports_detected_order_if_it_differs():
    with pytest.raises(CaffeError, match="fit the order nut,bolt"):
        infer_from_boxes([RIGHT_BOX, LEFT_BOX])


def test_infer_class_names_rejects_inconclusive_detections():
    with pytest.raises(CaffeError, match="do not confirm"):
        infer_from_boxes([LOWER_BOX, LOWER_BOX])


def test_infer_class_names_rejects_fewer_outputs_than_classes():
    with pytest.raises(CaffeError, match="scores 1 classes and the background, but pets has 2"):
        infer_from_boxes([LEFT_BOX])


@pytest.mark.parametrize(
    ("cat_index", "dog_index", "expected"),
    [(7, 11, list(VOC_CLASSES)), (0, 1, ["cat", "dog"])],
    ids=["VOC order", "dataset order"],
)
def test_infer_class_names_locates_voc_subset_among_20_outputs(cat_index, dog_index, expected):
    boxes = [LOWER_BOX] * 20
    boxes[cat_index] = LEFT_BOX
    boxes[dog_index] = RIGHT_BOX
    assert infer_from_boxes(boxes, names=["cat", "dog"]) == expected


def test_check_shared_classes_rejects_dataset_without_any_class_of_detector():
    dataset = make_dataset({"a.jpg": [("cat", LEFT_BOX)]})
    with pytest.raises(CaffeError, match="has none of those: its classes are cat"):
        check_shared_classes(["circle"], dataset, "weights")
