"""COCO JSON, and the variants that labeling tools export."""

import numpy as np
import pytest

from support.coco import make_coco_annotation, open_one_image_coco
from support.labeled import (
    CAT_BOX,
    create_coco_json,
    create_file,
    create_image,
    get_boxes_by_id,
    get_split_ids,
    open_path,
)

MASK = {"counts": [0, 4800], "size": [60, 80]}
CVAT_ATTRIBUTES = {"occluded": False}


@pytest.mark.parametrize(
    ("rotation", "segmentation", "expected_box"),
    [
        (90, [], [35, 10, 44, 49]),
        (270.0, [], [35, 10, 44, 49]),
        (0, [], [20, 25, 59, 34]),
        ("left", [], [20, 25, 59, 34]),
        (90, MASK, [20, 25, 59, 34]),
    ],
)
def test_coco_reader_encloses_cvat_rotated_box(tmp_path, rotation, segmentation, expected_box):
    record = make_coco_annotation(
        1, bbox=(20, 25, 40, 10), attributes={"rotation": rotation}, segmentation=segmentation
    )
    (example,) = open_one_image_coco(tmp_path, [record]).examples
    x1, y1, x2, y2 = expected_box
    np.testing.assert_allclose(example.objects.boxes, [expected_box])
    np.testing.assert_allclose(example.coco.bboxes, [[x1, y1, x2 - x1 + 1, y2 - y1 + 1]])


@pytest.mark.parametrize(
    ("fields", "option", "is_crowd"),
    [
        ({"segmentation": MASK, "attributes": CVAT_ATTRIBUTES}, "", False),
        ({"segmentation": MASK}, "", True),
        ({"attributes": CVAT_ATTRIBUTES}, "", True),
        ({"segmentation": MASK, "attributes": CVAT_ATTRIBUTES}, "iscrowd: crowd", True),
        ({"segmentation": MASK}, "iscrowd: object", False),
    ],
)
def test_coco_reader_distinguishes_cvat_masks_from_crowds(tmp_path, fields, option, is_crowd):
    create_file(tmp_path / "label_options.yml", option)
    flagged = make_coco_annotation(1, bbox=(40, 0, 20, 20), iscrowd=1, **fields)
    (example,) = open_one_image_coco(tmp_path, [make_coco_annotation(1), flagged]).examples
    assert example.objects.crowd.tolist() == [False, is_crowd]
    assert example.objects.difficult.tolist() == [False, is_crowd]


def test_coco_reader_takes_masks_as_objects_when_every_annotation_is_a_crowd(tmp_path):
    dataset = open_one_image_coco(tmp_path, [make_coco_annotation(1, iscrowd=1, segmentation=MASK)])
    assert dataset.examples[0].objects.difficult.tolist() == [False]


def test_coco_reader_qualifies_equal_names_by_their_supercategories(tmp_path):
    categories = [
        {"id": 1, "name": "crane", "supercategory": "bird"},
        {"id": 2, "name": "crane", "supercategory": "machine"},
    ]
    dataset = open_one_image_coco(tmp_path, [make_coco_annotation(1)], categories)
    assert dataset.classes == ["crane (bird)", "crane (machine)"]


def test_coco_reader_omits_roboflow_supercategory_from_classes(tmp_path):
    categories = [
        {"id": 0, "name": "pets", "supercategory": "none"},
        {"id": 7, "name": "cat", "supercategory": "pets"},
    ]
    for split, name in (("train", "a"), ("valid", "b"), ("test", "c")):
        create_image(tmp_path / split / f"{name}.jpg")
        create_coco_json(tmp_path / split / "_annotations.coco.json", [f"{name}.jpg"], categories)
    assert get_split_ids(tmp_path) == {"train": "a", "val": "b", "test": "c"}
    assert open_path(tmp_path).classes == ["cat"]


@pytest.fixture
def official_layout(tmp_path):
    """Two sets that share an image name, each with a keypoints file beside its instances."""
    categories = [{"id": 7, "name": "cat"}, {"id": 2, "name": "dog"}]
    for image_set, names in (("train2017", ["a.jpg", "b.jpg"]), ("val2017", ["a.jpg"])):
        for name in names:
            create_image(tmp_path / image_set / name)
        for task in ("instances", "person_keypoints"):
            path = tmp_path / f"annotations/{task}_{image_set}.json"
            create_coco_json(path, names, categories, iscrowd=int(image_set == "val2017"))
    return tmp_path


def test_open_splits_reads_only_instances_of_official_layout(official_layout):
    assert get_split_ids(official_layout) == {"train": "train2017/a.jpgb", "test": "val2017/a.jpg"}
    assert open_path(official_layout).issues == []


def test_open_imdb_finds_images_of_one_file_in_official_layout(official_layout):
    dataset = open_path(official_layout / "annotations/instances_val2017.json")
    assert get_boxes_by_id(dataset) == {"val2017/a.jpg": [CAT_BOX]}
    assert dataset.examples[0].objects.difficult.tolist() == [True]
    assert dataset.classes == ["cat", "dog"]
    assert dataset.issues == []


@pytest.mark.parametrize(
    ("annotation_name", "image_name"),
    [
        ("result.json", r"images\a.jpg"),
        ("result.json", "../../media/upload/1/a.jpg"),
        ("annotations/instances_default.json", "a.jpg"),
    ],
)
def test_open_imdb_resolves_image_paths_of_tool_exports(tmp_path, annotation_name, image_name):
    create_image(tmp_path / "images/a.jpg")
    path = create_coco_json(tmp_path / annotation_name, [image_name, "missing.jpg"])
    for dataset in (open_path(tmp_path), open_path(path)):
        assert get_boxes_by_id(dataset) == {"a": [CAT_BOX]}
        assert [issue.detail for issue in dataset.issues] == [": missing.jpg"]
