"""The `eval-recall` command."""

import pickle
from functools import partial

import numpy as np
import pytest

from support.detectors import write_voc
from support.labeled import CAT_BOX, CAT_XML, create_file


@pytest.fixture
def run_eval_recall(run_command, tmp_path):
    """Return a function that runs the command on three images, for which p.pkl has proposals."""
    write_voc(tmp_path / "VOCdevkit2007/VOC2007", dict.fromkeys("cab", CAT_XML))
    boxes = [[CAT_BOX], [[0, 0, 5, 5], [10, 20, 29, 40]], []]
    create_file(tmp_path / "p.pkl", pickle.dumps(list(map(np.array, boxes))))
    return partial(
        run_command, "eval-recall", "--imdb", "voc_2007_trainval", "--set", "DATA_DIR", tmp_path
    )


def test_eval_recall_prints_py_faster_rcnn_format(run_eval_recall):
    status, output, _ = run_eval_recall("--method", "rpn", "--rpn-file", "p.pkl")
    values = ["0.500", "0.667", "0.667", "0.667", "0.333", "0.333"]
    names = ["AverageRec", *(f"Recall@0.{tenths}" for tenths in range(5, 10))]
    lines = output.splitlines()
    assert status == 0
    assert lines[1] == "warning: 1 images have no proposals: b.jpg"
    assert lines[2:] == ["Method: rpn", *map(": ".join, zip(names, values)), *values]


@pytest.mark.parametrize(
    ("arguments", "expected_recall"),
    [(["--proposals", "p.pkl", "--limit", 1], "0.333"), (["--method", "gt"], "1.000")],
)
def test_eval_recall_applies_limit_and_method(run_eval_recall, arguments, expected_recall):
    _, output, _ = run_eval_recall(*arguments)
    assert f"AverageRec: {expected_recall}" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--method", "gt", "--area", "large"], "no labeled object"), ([], "selective_search_data")],
)
def test_eval_recall_reports_missing_objects_or_proposals(run_eval_recall, arguments, message):
    _, _, errors = run_eval_recall(*arguments)
    assert message in errors
