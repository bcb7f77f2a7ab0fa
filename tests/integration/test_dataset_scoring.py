"""Scores on datasets with repaired boxes, case-sensitive classes or unusable files."""

import json
from dataclasses import replace

import numpy as np
import pytest

from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.detection_table import DetectionTable
from caffe_lite.evaluation.evaluator import evaluate_detections
from caffe_lite.evaluation.result_files import write_coco_results, write_voc_results
from caffe_lite.evaluation.scored_dataset import DatasetSelection

from support.coco import make_coco_annotation, open_one_image_coco
from support.evaluations import LEFT_BOX, RIGHT_BOX, make_dataset, make_detection
from support.labeled import (
    create_coco_json,
    create_file,
    create_image,
    create_labeled_images,
    get_example_ids,
    open_path,
)


def compute_coco_ap(dataset, detections):
    return evaluate_detections(dataset, [detections], ["cat"]).coco_scores.stats[0]


def open_for_scoring(imdb, skip_unusable=False):
    return DatasetSelection(str(imdb), skip_unusable=skip_unusable).open_dataset("")


@pytest.fixture
def kings(tmp_path):
    """A COCO dataset with a K at LEFT_BOX and a k at RIGHT_BOX."""
    records = [
        make_coco_annotation(1, 1, (0, 0, 20, 20)),
        make_coco_annotation(1, 2, (40, 0, 20, 20)),
    ]
    categories = [{"id": 1, "name": "K"}, {"id": 2, "name": "k"}]
    return open_one_image_coco(tmp_path / "data", records, categories)


@pytest.mark.parametrize("metric", ["area", "coco"])
@pytest.mark.parametrize(
    ("left_label", "right_label", "expected_aps"),
    [("K", "k", {"K": 1, "k": 1}), ("k", "K", {"K": 0, "k": 0}), ("K", "K", {"K": 1, "k": 0})],
)
def test_case_variants_are_scored_separately(kings, metric, left_label, right_label, expected_aps):
    detections = [
        make_detection(left_label, 1, LEFT_BOX),
        make_detection(right_label, 0.5, RIGHT_BOX),
    ]
    classes = sorted({left_label, right_label})
    evaluation = evaluate_detections(replace(kings, metric=metric), [detections], classes)
    assert evaluation.compute_class_aps() == expected_aps


def test_result_files_keep_case_variants_separate(tmp_path, kings):
    detections = [[make_detection("K", 1, LEFT_BOX), make_detection("k", 1, RIGHT_BOX)]]
    results = json.loads(write_coco_results(tmp_path, kings.examples, detections).read_text())
    assert [result["category_id"] for result in results] == [1, 2]
    write_voc_results(tmp_path, kings, DetectionTable(detections, kings.classes))
    assert len({path.name.lower() for path in tmp_path.glob("comp4_*")}) == 2


def test_coco_metric_uses_enclosing_box_of_rotated_annotation(tmp_path):
    record = make_coco_annotation(1, bbox=(20, 25, 40, 10), attributes={"rotation": 90})
    dataset = open_one_image_coco(tmp_path, [record])
    assert compute_coco_ap(dataset, [make_detection("cat", 1, [35, 10, 44, 49])]) == 1


def test_coco_metric_uses_scaled_boxes_of_enlarged_image(tmp_path):
    upscaled_box = [20, 40, 59, 99]
    pixels = np.zeros((120, 160), np.uint8)
    pixels[40:100, 20:60] = 255
    create_image(tmp_path / "a.jpg", pixels=pixels)
    dataset = open_path(create_coco_json(tmp_path / "labels.json", ["a.jpg"]))
    assert compute_coco_ap(dataset, [make_detection("cat", 1, upscaled_box)]) == 1


def test_coco_metric_counts_annotation_with_id_0(tmp_path):
    """pycocotools stores a match as the annotation's id, and so takes id 0 for no match."""
    records = [
        make_coco_annotation(1, bbox=(0, 0, 20, 20), id=0),
        make_coco_annotation(1, bbox=(40, 0, 20, 20), id=1),
    ]
    detections = [make_detection("cat", 0.9, LEFT_BOX), make_detection("cat", 0.8, RIGHT_BOX)]
    assert compute_coco_ap(open_one_image_coco(tmp_path, records), detections) == 1


def test_coco_metric_raises_detection_limit_for_165_objects_of_a_class():
    boxes = [(20 * index, 0, 20 * index + 15, 15) for index in range(165)]
    dataset = make_dataset({"a.jpg": [("cell", box) for box in boxes]})
    detections = [make_detection("cell", 1, box) for box in boxes]
    scores = evaluate_detections(dataset, [detections], ["cell"]).coco_scores
    assert scores.stats[0] == 1
    assert "maxDets=400" in scores.summary


@pytest.mark.parametrize("has_lists", [False, True])
@pytest.mark.parametrize(("name", "content"), [("b.jpg", "x"), ("b.xml", "<a"), ("b.jpg", None)])
def test_scoring_stops_for_unusable_image_of_scored_split_only(tmp_path, has_lists, name, content):
    create_labeled_images(tmp_path / "test", "ab")
    create_labeled_images(tmp_path / "val", "c")
    if has_lists:
        create_file(tmp_path / "ImageSets/Main/test.txt", "a\nb\n")
        create_file(tmp_path / "ImageSets/Main/val.txt", "c\n")
    (tmp_path / "test" / name).unlink()
    if content:
        create_file(tmp_path / "test" / name, content)
    with pytest.raises(CaffeError, match=r"(?s)--skip-unusable to score the other 1:.*[/']b"):
        open_for_scoring(tmp_path)
    assert get_example_ids(open_for_scoring(tmp_path, skip_unusable=True)) == ["a"]
    assert get_example_ids(open_for_scoring(f"{tmp_path}:val")) == ["c"]


def test_scoring_stops_when_one_of_two_json_files_is_corrupt(tmp_path):
    create_image(tmp_path / "a.jpg")
    create_image(tmp_path / "b.jpg")
    create_coco_json(tmp_path / "first.json", ["a.jpg"])
    assert get_example_ids(open_for_scoring(tmp_path)) == ["a"]
    create_file(tmp_path / "second.json", "{")
    with pytest.raises(CaffeError, match=r"(?s)--skip-unusable.*second.json"):
        open_for_scoring(tmp_path)
