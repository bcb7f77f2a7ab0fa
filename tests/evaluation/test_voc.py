"""Tests of VOC's matching and average precision."""

import pytest


def test_match_detections_marks_duplicates_but_not_difficult_matches_as_false(pet_evaluation):
    masks = [mask.tolist() for mask in pet_evaluation.false_positive_masks]
    assert masks == [[True, False, False], [True, True], [True, False]]


def test_match_detections_gives_each_object_its_highest_scoring_match(pet_evaluation):
    indices = [per_image.tolist() for per_image in pet_evaluation.matched_detection_indices]
    assert indices == [[1, -1, -1], [], [-1, 1]]


def test_curve_has_precision_for_each_detection_by_descending_score(pet_evaluation):
    expected = [0, 1, 1 / 2, 2 / 3, 2 / 4, 2 / 5]
    assert pet_evaluation.curves["cat"].precision == pytest.approx(expected)


@pytest.mark.parametrize(("eleven_point", "expected"), [(False, 5 / 9), (True, 6 / 11)])
def test_compute_ap_follows_each_definition(pet_evaluation, eleven_point, expected):
    assert pet_evaluation.curves["cat"].compute_ap(eleven_point) == pytest.approx(expected)
