"""Tests of VOC's and COCO's result files."""

import json

from caffe_lite.datasets.opening import open_imdb
from caffe_lite.evaluation.detection_table import DetectionTable
from caffe_lite.evaluation.result_files import write_coco_results, write_voc_results

from support.coco import write_coco_dataset
from support.evaluations import make_detection
from support.labeled import CAT_BOX


def test_write_voc_results_keeps_image_order_and_counts_from_one(pet_evaluation, tmp_path):
    table = DetectionTable(pet_evaluation.detections, ["dog", "cat"])
    write_voc_results(tmp_path, pet_evaluation.dataset, table)
    assert (tmp_path / "comp4_det_test_dog.txt").read_text() == ""
    lines = (tmp_path / "comp4_det_test_cat.txt").read_text().splitlines()
    assert len(lines) == 6
    assert lines[0] == "a 0.600 1.0 1.0 20.0 20.0"
    assert lines[-1] == "b 0.700 41.0 1.0 60.0 20.0"


def test_write_coco_results_uses_ids_of_annotation_file_and_box_sizes(tmp_path):
    write_coco_dataset(tmp_path, "image_info_test-dev2015", "test2015", [42])
    examples = open_imdb("coco_2015_test-dev", tmp_path).examples
    path = write_coco_results(tmp_path, examples, [[make_detection("Dog", 0.25, CAT_BOX)]])
    assert path.name == "detections_test-dev2015_results.json"
    expected = {"image_id": 42, "category_id": 18, "bbox": [10, 20, 20, 30], "score": 0.25}
    assert json.loads(path.read_text()) == [expected]
