"""The comparison of the GPU benchmark's results with its targets."""

import pytest

from benchmarks.gpu.targets import Comparison, WorkerOutcome
from benchmarks.results import FAILED, MISSED, PASSED


def make_training_row(precision, ms_by_variant):
    """Return the row for a caffe_lite time of 2 ms."""
    native = WorkerOutcome({"train": {"ms": 2}}, "native.log")
    results = {f"train {variant}": {"ms": ms} for variant, ms in ms_by_variant.items()}
    torchvision = WorkerOutcome(results, "torchvision.log", error="timed out")
    return Comparison("ZF", precision, native, torchvision).make_speed_row("train")


@pytest.mark.parametrize(("precision", "expected"), [("bf16", MISSED), ("tf32", PASSED)])
def test_speed_row_judges_against_fastest_variant(precision, expected):
    row = make_training_row(precision, {"eager": 5, "compiled": 3})
    assert row.status == expected
    assert row.note == "torchvision compiled 3.00 ms"


def test_speed_row_names_variant_that_did_not_finish():
    row = make_training_row("bf16", {"eager": 5})
    assert row.status == PASSED
    assert row.note == "torchvision eager 5.00 ms; compiled did not finish"


def test_speed_row_fails_when_no_variant_finished():
    row = make_training_row("bf16", {})
    assert row.status == FAILED
    assert row.note == "timed out"
