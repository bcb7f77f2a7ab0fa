"""The locations of the repository, its test data and optional third-party checkouts."""

from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]
GOLDEN_DIRECTORY = REPOSITORY_ROOT / "tests" / "golden"
TINY_MODEL_DIRECTORY = REPOSITORY_ROOT / "models" / "demo" / "tiny" / "faster_rcnn_end2end"
PY_FASTER_RCNN_ROOT = REPOSITORY_ROOT.parent / "shared" / "upstream" / "py-faster-rcnn"
MATLAB_MODELS_DIRECTORY = PY_FASTER_RCNN_ROOT.parent / "wild" / "caibing1872-faster_rcnn" / "models"

requires_py_faster_rcnn = pytest.mark.skipif(
    not PY_FASTER_RCNN_ROOT.is_dir(),
    reason="py-faster-rcnn's own prototxts are not beside the checkout",
)
