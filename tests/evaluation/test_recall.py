"""The recall of proposals."""

import numpy as np
import pytest

from caffe_lite.evaluation.recall import compute_proposal_recall

from support.evaluations import LEFT_BOX, LOWER_BOX, RIGHT_BOX, make_dataset


@pytest.fixture
def examples():
    """Four objects that count, two of which compete for one proposal."""
    nearly_left_box = (0, 0, 19, 15)
    objects_by_image = {
        "a.jpg": [
            ("cat", nearly_left_box),
            ("cat", LEFT_BOX),
            ("dog", RIGHT_BOX),
            ("dog", LOWER_BOX, True),
        ],
        "b.jpg": [("cat", (0, 0, 39, 39))],
        "c.jpg": [],
    }
    examples = make_dataset(objects_by_image).examples
    for example, boxes in zip(examples, ([(40, 0, 59, 11), LEFT_BOX], [], [LEFT_BOX])):
        example.proposals = np.array(boxes, np.float32).reshape(-1, 4)
    return examples


def test_compute_proposal_recall_matches_each_proposal_to_one_object(examples):
    recall = compute_proposal_recall(examples)
    assert recall.ious.tolist() == [0, 1, 0.6, 0]
    assert recall.compute_at_iou(0.6) == 0.5
    assert recall.compute_at_iou(0.65) == 0.25
    assert recall.average == pytest.approx((3 * 0.5 + 7 * 0.25) / 10)


def test_compute_proposal_recall_limits_proposals_per_image(examples):
    assert compute_proposal_recall(examples, limit=1).compute_at_iou(0.5) == 0.25


def test_compute_proposal_recall_counts_only_objects_in_area_range(examples):
    assert compute_proposal_recall(examples, area="small").compute_at_iou(0.5) == pytest.approx(
        2 / 3
    )
    assert np.isnan(compute_proposal_recall(examples, area="large").average)
