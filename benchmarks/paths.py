"""The files of the clone that the benchmarks use."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
TINY_MODEL_DIRECTORY = REPOSITORY_ROOT / "models/demo/tiny/faster_rcnn_end2end"
VGG16_MODEL_DIRECTORY = REPOSITORY_ROOT / "models/pascal_voc/VGG16/faster_rcnn_end2end"
SAMPLE_IMAGE_PATH = REPOSITORY_ROOT / "docs/detections.jpg"


def import_test_support(name: str) -> ModuleType:
    """Import the module `name` of tests/support, which is not an installed package."""
    tests_directory = str(REPOSITORY_ROOT / "tests")
    if tests_directory not in sys.path:
        sys.path.append(tests_directory)
    return importlib.import_module(f"support.{name}")
