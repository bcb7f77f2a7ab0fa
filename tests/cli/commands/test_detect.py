"""Tests of `caffe-lite detect`."""

import json
import shutil
from pathlib import Path

from caffe_lite.imaging.codecs import read_image

from support.labeled import create_file
from support.paths import TINY_MODEL_DIRECTORY


def test_detect_annotates_other_images_after_undecodable_one(
    run_command, shapes_directory, trained_weights
):
    create_file(Path("in/0.jpg"), "not an image")
    for name in "a.jpg", "a.PNG":
        shutil.copy(shapes_directory / "JPEGImages/000205.jpg", f"in/{name}")
    model = "--def", TINY_MODEL_DIRECTORY / "test.prototxt", "--net", trained_weights
    status, _, stderr = run_command("detect", "in", *model, "--output", "in")
    assert status == 1
    assert stderr.startswith("error: in/0.jpg: cannot be decoded")
    records = json.loads(Path("in/detections.json").read_text())
    assert len({record["picture"] for record in records}) == 2
    for record in records:
        assert (read_image(record["picture"]) != read_image(record["image"])).any()
        assert set(record["detections"][0]) == {"label", "class_id", "score", "box", "roi"}
