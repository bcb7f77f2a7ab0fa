"""Tests of COCO's average precision, with pycocotools as the reference."""

from dataclasses import replace

import numpy as np
import pytest

from caffe_lite.datasets.opening import open_imdb
from caffe_lite.evaluation.evaluator import evaluate_detections
from caffe_lite.evaluation.result_files import write_coco_results

from support.coco import CATEGORIES, make_coco_annotation, write_coco_dataset
from support.evaluations import LEFT_BOX, LOWER_BOX, RIGHT_BOX, make_dataset, make_detection
from support.labeled import create_file

CLASSES = ["person", "car", "dog"]


def evaluate_with_pycocotools(annotation_path, dataset, detections):
    """Return a COCOeval on the written result file, ready for `summarize`."""
    ground_truth = pytest.importorskip("pycocotools.coco").COCO(annotation_path)
    results_path = write_coco_results(annotation_path.parent, dataset.examples, detections)
    results = ground_truth.loadRes(str(results_path))
    reference = pytest.importorskip("pycocotools.cocoeval").COCOeval(ground_truth, results, "bbox")
    reference.evaluate()
    reference.accumulate()
    return reference


def test_coco_scores_match_pycocotools_on_unrepaired_annotations(tmp_path):
    rng = np.random.default_rng(0)
    image_ids = [500, 20, 3000, 7, 41, 900]
    degenerate = make_coco_annotation(7, bbox=(5, 5, 0.5, 9))
    duplicate = make_coco_annotation(7, 3)
    annotations = [degenerate, duplicate, duplicate]
    for _ in range(70):  # some of these cross the image's edge
        bbox = [*rng.uniform(0, 150, 2).round(2), *rng.uniform(5, 150, 2).round(2)]
        area = bbox[2] * bbox[3] * rng.uniform(0.3, 1)
        is_crowd = int(rng.random() < 0.1)
        image_id = int(rng.choice(image_ids[:-1]))
        category_id = int(rng.choice([1, 3]))
        annotations.append(
            make_coco_annotation(image_id, category_id, bbox, area=area, iscrowd=is_crowd)
        )
    path = write_coco_dataset(
        tmp_path, "instances_minival2014", "val2014", image_ids, annotations, (200, 240)
    )
    # Rename one image, so that the order of the examples differs from that of the ids.
    (image_path,) = (tmp_path / "coco/images/val2014").glob("*3000.jpg")
    new_name = image_path.name.replace("000000003000", "0")
    create_file(path, path.read_text().replace(image_path.name, new_name))
    image_path.rename(image_path.with_name(new_name))
    dataset = open_imdb("coco_2014_minival", tmp_path)

    names = {category["id"]: category["name"] for category in CATEGORIES}
    detections_by_id = {
        image_id: [make_detection("dog", 0.5, LEFT_BOX), make_detection("unicorn", 1, LEFT_BOX)]
        for image_id in image_ids
    }
    for annotation in annotations * 2:
        x, y, width, height = np.abs(annotation["bbox"] + rng.normal(0, 3, 4))
        label = names[annotation["category_id"]]
        detection = make_detection(label, round(rng.random(), 1), (x, y, x + width, y + height))
        detections_by_id[annotation["image_id"]].append(detection)
    detections = [detections_by_id[example.coco.id] for example in dataset.examples]

    reference = evaluate_with_pycocotools(path, dataset, detections)
    reference.summarize()
    evaluation = evaluate_detections(dataset, detections, ["unicorn", "dog", "car", "person"])
    assert min(reference.stats) > 0
    assert evaluation.coco_scores.stats == pytest.approx(reference.stats, abs=1e-12)
    assert evaluation.compute_mean_ap() == pytest.approx(reference.stats[0], abs=1e-12)
    person_ap, car_ap, _ = reference.eval["precision"][..., 0, -1].mean((0, 1))
    expected_aps = {"unicorn": None, "dog": None, "car": car_ap, "person": person_ap}
    assert evaluation.compute_class_aps() == pytest.approx(expected_aps)


@pytest.mark.parametrize("seed", range(12))
def test_coco_scores_match_pycocotools_on_crowded_scenes_with_ties(tmp_path, capsys, seed):
    """The scenes have areas on the ranges' edges, equal IoUs and scores, and 340 detections."""
    rng = np.random.default_rng(seed)
    image_ids = [9, 2, 30]

    def sample_bbox():
        return [*(rng.integers(0, 3, 2) * 8).tolist(), *rng.choice([16, 24, 32, 40], 2).tolist()]

    def sample_detection():
        x, y, width, height = sample_bbox()
        box = x, y, x + width - 1, y + height - 1
        return make_detection(rng.choice(CLASSES), rng.integers(9) / 9, box)

    annotations = [
        make_coco_annotation(
            int(rng.choice(image_ids)),
            int(rng.choice([1, 3])),
            bbox=sample_bbox(),
            area=int(rng.choice([9, 32**2, 2000, 96**2, 20000])),
            iscrowd=int(rng.random() < 0.15),
            id=index + 1,
        )
        for index in range(rng.integers(3, 40))
    ]
    path = write_coco_dataset(tmp_path, "instances_val2014", "val2014", image_ids, annotations)
    dataset = open_imdb("coco_2014_val", tmp_path)
    detection_counts = rng.permutation([0, 12, 340])
    detections = [[sample_detection() for _ in range(count)] for count in detection_counts]

    reference = evaluate_with_pycocotools(path, dataset, detections)
    capsys.readouterr()
    reference.summarize()
    scores = evaluate_detections(dataset, detections, CLASSES).coco_scores
    np.testing.assert_allclose(scores.stats, reference.stats, rtol=0, atol=1e-12)
    assert scores.summary == capsys.readouterr().out.rstrip()


def compute_coco_aps(detections):
    """Score one image of a VOC-style dataset, which has a difficult cat, by COCO's metric."""
    objects = [("cat", LEFT_BOX), ("cat", RIGHT_BOX, True), ("dog", LOWER_BOX)]
    dataset = replace(make_dataset({"a.jpg": objects}), metric="coco")
    return evaluate_detections(dataset, [detections], ["cat", "dog"]).compute_class_aps()


def test_coco_metric_ignores_match_of_difficult_object():
    detections = [make_detection("cat", 0.9, RIGHT_BOX), make_detection("cat", 0.5, LEFT_BOX)]
    assert compute_coco_aps(detections)["cat"] == pytest.approx(1)


def test_coco_metric_does_not_treat_difficult_object_as_crowd():
    inside_difficult = make_detection("cat", 0.8, (42, 2, 46, 6))
    assert compute_coco_aps([inside_difficult, make_detection("cat", 0.5, LEFT_BOX)])["cat"] == 0.5


def test_coco_metric_averages_over_iou_thresholds():
    detection_at_iou_70 = make_detection("dog", 0.5, (0, 35, 19, 48))
    assert compute_coco_aps([detection_at_iou_70])["dog"] == pytest.approx(0.5)


def test_coco_metric_is_zero_without_detections():
    assert compute_coco_aps([]) == {"cat": 0, "dog": 0}
