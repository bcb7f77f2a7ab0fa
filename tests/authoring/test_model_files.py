"""The files that `new` writes, and the command that it suggests."""

import json
import re
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from caffe_lite.authoring.model_files import ModelOptions
from caffe_lite.authoring.presets import PRESETS
from caffe_lite.config import Config
from caffe_lite.proto.solvers import SolverDefinition

from support.photos import copy_labeled_photos, parse_suggested_command
from support.resnets import make_resnet_tensors
from support.scenes import write_scenes


@pytest.fixture(scope="module")
def photos(shapes_directory, tmp_path_factory):
    return copy_labeled_photos(tmp_path_factory.mktemp("new") / "all", shapes_directory, range(7))


@pytest.mark.parametrize("backbone", PRESETS)
def test_new_writes_matching_training_and_test_nets(run_command, photos, backbone):
    status, stdout, _ = run_command("new", photos, "--output", "m", "--backbone", backbone.upper())
    assert status == 0
    assert parse_suggested_command(stdout)[:3] == ["train", "--solver", "m/solver.prototxt"]
    assert len(list(Path("m").iterdir())) == 4
    assert (SolverDefinition.read("m/solver.prototxt").weights or None) == PRESETS[backbone].weights

    training_net = json.loads(run_command("inspect", "m/solver.prototxt", "--json")[1])
    test_net = json.loads(run_command("inspect", "m/test.prototxt", "--json")[1])
    assert training_net["params"] == test_net["params"]
    assert test_net["blobs"]["cls_prob"] == [None, 4]
    assert training_net["blobs"]["data"][2] == 200  # The largest of cfg.yml's scales.


def test_new_follows_user_size_and_backs_up_only_changed_model(run_command, photos):
    anchor_sizes = []
    for settings in ([], [], ["--set", "TRAIN.SCALES", "[320]"]):
        stdout = run_command("new", photos, "--output", "m", *settings)[1]
        anchor_sizes.append(int(re.search(r"anchors of (\d+)", stdout)[1]))
        assert Path("m/cfg.yml.1").exists() == bool(settings)
        assert ("cfg.yml.1" in stdout) == bool(settings)
    assert anchor_sizes[2] == pytest.approx(2 * anchor_sizes[0], rel=0.06)
    assert "SCALES: [320]\n  MAX" in Path("m/cfg.yml").read_text().split("TEST")[1]


def test_new_takes_backbone_from_weights(run_command, photos):
    save_file(make_resnet_tensors((3, 4, 6, 0), bottleneck=False), "r.safetensors")
    argv = ("new", photos, "--output", "m", "--weights", "r.safetensors")
    assert "ResNet-34 for 3 classes" in run_command(*argv)[1]
    assert "r.safetensors holds resnet34" in run_command(*argv, "--backbone", "resnet18")[2]


def test_new_writes_fitted_nms_thresholds(run_command, tmp_path):
    objects = [("card", (0, 0, 59, 59)), ("card", (15, 0, 74, 59))]
    write_scenes(tmp_path / "data", lambda *_: objects, 5)
    assert run_command("new", "data", "--backbone", "tiny", "--output", "m")[0] == 0
    cfg = Config()
    cfg.update_from_file("m/cfg.yml")
    assert (cfg.TEST.NMS, cfg.TEST.RPN_NMS_THRESH) == (0.7, 0.8)


def test_suggested_command_excludes_validation_images_from_training(
    run_command, photos, shapes_directory, tmp_path
):
    copy_labeled_photos(tmp_path / "val", shapes_directory, range(2))
    stdout = run_command("new", photos, "--val", "val", "--output", "m", "--backbone", "tiny")[1]
    assert "all: 5 images" in run_command(*parse_suggested_command(stdout), "--iters", 1)[1]


@pytest.mark.parametrize(
    ("train_split", "val_split", "expected_test_split"),
    [("trainval-80", "trainval-20", "trainval-20"), ("test-80", None, "test-80-20")],
)
def test_open_splits_tests_named_split_only_on_requested_images(
    shapes_directory, train_split, val_split, expected_test_split
):
    splits = ModelOptions(
        imdb=f"{shapes_directory}:{train_split}",
        val_imdb=val_split and f"{shapes_directory}:{val_split}",
        output_directory=Path("unused"),
    ).open_splits()
    assert splits.test.imdb == f"{shapes_directory}:{expected_test_split}"
    assert splits.val is None
    training_ids = {example.id for example in splits.train.examples}
    assert training_ids.isdisjoint(example.id for example in splits.test.examples)
