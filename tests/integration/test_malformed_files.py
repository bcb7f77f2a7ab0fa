"""Malformed files give clear errors, and no name in a file leads out of the output directory."""

import re

import pytest

import caffe_lite as caffe
from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.proto.weights import LayerWeights, Weights, read_weights, write_weights

from support.detectors import format_voc_object
from support.fuzzing.targets import TARGETS
from support.labeled import create_file, create_labeled_images
from support.malformed_files import CASES, PICKLE_SIDE_EFFECT, SLOW_CASES
from support.paths import REPOSITORY_ROOT, TINY_MODEL_DIRECTORY


@pytest.mark.parametrize("name", [name for name in CASES if name not in SLOW_CASES])
def test_command_rejects_file_beyond_limit(run_command, tmp_path, name):
    arguments, expected_pattern = CASES[name](tmp_path)
    status, stdout, stderr = run_command(*arguments)
    assert status == 1
    assert re.search(expected_pattern, stdout + stderr)
    assert not (tmp_path / PICKLE_SIDE_EFFECT).exists()


@pytest.mark.parametrize("name", TARGETS)
def test_reader_raises_only_clear_errors_for_mutated_files(name, tmp_path, monkeypatch, caplog):
    caplog.set_level("ERROR", "caffe_lite")  # xdist cannot serialize every name that is logged
    monkeypatch.chdir(tmp_path)
    target = TARGETS[name].create(tmp_path)
    target.consume(create_file(target.path, target.corpus[0]))
    was_accepted = [target.run_input(seed) for seed in range(40 + 5 * TARGETS[name].weight)]
    assert set(was_accepted) == {False, True}


@pytest.mark.parametrize("exp_dir", ["../up", "/root", "a/../../up", "C:\\up", "..\\up"])
def test_cfg_from_file_rejects_exp_dir_outside_output_directory(tmp_path, exp_dir):
    with pytest.raises(caffe.CaffeError, match=r"cfg.yml:1: EXP_DIR .* give --output"):
        caffe.cfg_from_file(create_file(tmp_path / "cfg.yml", f"EXP_DIR: {exp_dir}"))


def test_cfg_from_file_accepts_exp_dir_with_dots_inside_name(tmp_path):
    caffe.cfg_from_file(create_file(tmp_path / "cfg.yml", "EXP_DIR: runs/a..b"))
    assert caffe.cfg.EXP_DIR == "runs/a..b"


@pytest.mark.parametrize(
    ("exp_dir", "is_kept"), [("../up", False), ("/root", False), ("a/b", True)]
)
def test_read_weights_drops_exp_dir_outside_output_directory(tmp_path, exp_dir, is_kept):
    info = ModelInfo(settings={"EXP_DIR": exp_dir})
    write_weights(tmp_path / "a.caffemodel", Weights([LayerWeights("a", "ReLU", [])], info))
    assert ("EXP_DIR" in read_weights(tmp_path / "a.caffemodel").info.settings) == is_kept


def test_test_command_escapes_class_and_image_names_in_file_names(run_command, tmp_path):
    xml = format_voc_object("../../up", (11, 21, 30, 50))
    data = create_labeled_images(tmp_path / "a/b/data", ["image"], xml)
    create_file(data / "ImageSets/Main/test.txt", "../../../image")
    earlier_paths = set(tmp_path.rglob("*"))
    output_directory = tmp_path / "a/b/out"
    status, _, _ = run_command(
        *("test", "--def", TINY_MODEL_DIRECTORY / "test.prototxt"),
        *("--net", REPOSITORY_ROOT / "tests/stored/v3/tiny_trained.caffemodel"),
        *("--classes", "../../up,/b,..\\c", "--imdb", f"{data}:test"),
        *("--vis", "--output", output_directory),
    )
    assert status == 0
    new_files = [path for path in set(tmp_path.rglob("*")) - earlier_paths if path.is_file()]
    assert {path.parent for path in new_files} == {output_directory, output_directory / "vis"}
