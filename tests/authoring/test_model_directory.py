"""Writing a model into a directory that already holds one."""

from pathlib import Path

import pytest
from filelock import FileLock

from caffe_lite.authoring.model_directory import check_no_earlier_run, write_model_files
from caffe_lite.errors import CaffeError
from caffe_lite.proto.solvers import SolverDefinition

from support.scenes import alternate_glyphs, write_scenes

MODEL_OPTIONS = ("--output", "run", "--backbone", "tiny")
FINETUNE = ("finetune", "--cpu", "--iters", 1)


@pytest.fixture
def datasets(tmp_path):
    """The datasets `first` and `second`, which have different classes."""
    write_scenes(tmp_path / "first", alternate_glyphs(part="#"), 5)
    write_scenes(tmp_path / "second", alternate_glyphs(nut="O", bolt="T"), 5)


def read_visible_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def test_check_no_earlier_run_accepts_snapshot_only_as_initial_weights(tmp_path):
    weights_path = tmp_path / "vgg16_faster_rcnn_iter_70000.caffemodel"
    weights_path.touch()
    check_no_earlier_run(tmp_path, str(weights_path))
    (tmp_path / "solver.prototxt").write_text('weights: "hf:timm/vgg16.tv_in1k"')
    with pytest.raises(CaffeError, match="holds an earlier run"):
        check_no_earlier_run(tmp_path, str(weights_path))


@pytest.mark.parametrize("weights_name", ["final.caffemodel", "snapshots/a_iter_5.caffemodel"])
def test_write_model_files_changes_no_file_beside_trained_weights(tmp_path, weights_name):
    texts = {"solver.prototxt": "max_iter: 1", "train.prototxt": "first"}
    write_model_files(tmp_path, texts, None)
    (tmp_path / weights_name).parent.mkdir(exist_ok=True)
    (tmp_path / weights_name).touch()
    expected_files = read_visible_files(tmp_path)
    with pytest.raises(CaffeError, match=weights_name):
        write_model_files(tmp_path, texts | {"train.prototxt": "second"}, None)
    write_model_files(tmp_path, texts, None)
    assert read_visible_files(tmp_path) == expected_files


def test_new_and_finetune_leave_finished_run_unchanged(run_command, datasets):
    assert run_command(*FINETUNE, "first", *MODEL_OPTIONS)[0] == 0
    expected_files = read_visible_files("run")
    assert "add --resume" in run_command(*FINETUNE, "first", *MODEL_OPTIONS)[2]
    assert "another --output" in run_command(*FINETUNE, "second", *MODEL_OPTIONS)[2]
    assert "holds a trained model" in run_command("new", "second", *MODEL_OPTIONS)[2]
    assert read_visible_files("run") == expected_files


def test_finetune_backs_up_run_that_failed_before_first_snapshot(run_command, datasets):
    run_command("new", "first", *MODEL_OPTIONS)
    Path("run/metrics.jsonl").touch()
    Path("run/tiny_faster_rcnn_best.caffemodel").write_text("validated")
    assert run_command(*FINETUNE, "second", *MODEL_OPTIONS)[0] == 0
    assert Path("run/tiny_faster_rcnn_best.caffemodel.1").read_text() == "validated"


def test_new_backs_up_untrained_model_as_consistent_set(run_command, datasets):
    run_command("new", "first", *MODEL_OPTIONS)
    expected_text = Path("run/train.prototxt").read_text()
    run_command("new", "second", *MODEL_OPTIONS)
    solver = SolverDefinition.read("run/solver.prototxt.1")
    assert Path(solver.net.location.path).read_text() == expected_text
    assert solver.message.cfg == "cfg.yml.1"


def test_new_fails_while_another_run_locks_directory(run_command, datasets):
    Path("run").mkdir()
    with FileLock("run/.lock"):
        assert "another run is training" in run_command("new", "second", *MODEL_OPTIONS)[2]
