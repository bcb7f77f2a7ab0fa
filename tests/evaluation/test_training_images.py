"""Tests of the record that keeps a model's training images out of its scores."""

import shutil

import pytest

from caffe_lite import CaffeError
from caffe_lite.datasets.opening import open_imdb, open_splits
from caffe_lite.datasets.proposals import write_proposals
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.evaluation import training_images
from caffe_lite.evaluation.saved_detections import read_training_images
from caffe_lite.evaluation.training_images import (
    add_training_images,
    exclude_from_splits,
    exclude_training_images,
)
from caffe_lite.proto.weights import read_weights

from support.evaluations import write_stored_images
from support.labeled import create_file, create_labeled_images, get_example_ids
from support.paths import REPOSITORY_ROOT

MODEL_DIRECTORY = REPOSITORY_ROOT / "tests/stored/v2"
RUN_DIRECTORY = REPOSITORY_ROOT / "tests/stored/v4"
TRAIN_COMMAND = "train", "--solver", MODEL_DIRECTORY / "solver.prototxt", "--cpu"


def record_training(imdb, record=()):
    dataset = open_imdb(str(imdb), "")
    return add_training_images(record, dataset.examples, dataset.split)


def list_scored_ids(imdb, record):
    return get_example_ids(exclude_training_images(open_imdb(str(imdb), "", "test"), record))


@pytest.fixture
def data(tmp_path):
    return create_labeled_images(tmp_path / "data", "abcdefghij")


def test_exclude_training_images_rejects_holdout_of_directory_that_was_trained_on(data):
    with pytest.raises(CaffeError, match="data:test: the weights were trained on 2 of its 2"):
        list_scored_ids(f"{data}:test", record_training(data))


def test_exclude_training_images_recognizes_renamed_copies(data, tmp_path):
    other_data = create_labeled_images(tmp_path / "other", ["xa", "xb", "new"])
    for stem in "ab":
        shutil.copy(data / f"{stem}.jpg", other_data / f"x{stem}.jpg")
    assert list_scored_ids(other_data, record_training(data)) == ["new"]


def test_exclude_training_images_keeps_only_new_images_of_grown_dataset(data):
    record = record_training(data)
    create_labeled_images(data, "klmnopqrstuvwxyz")
    holdout_ids = get_example_ids(open_imdb(f"{data}:test", ""))
    expected_ids = [stem for stem in holdout_ids if stem > "j"]
    assert 0 < len(expected_ids) < len(holdout_ids)
    assert list_scored_ids(f"{data}:test", record) == expected_ids


def test_exclude_training_images_reduces_directory_to_holdout_after_training_on_rest(data):
    record = record_training(f"{data}:train")
    assert list_scored_ids(data, record) == list_scored_ids(f"{data}:test", [])


@pytest.mark.parametrize(("trained", "scored"), [("", ""), ("", ":train"), (":test", ":test")])
def test_exclude_training_images_allows_scoring_the_training_set(data, trained, scored):
    record = record_training(f"{data}{trained}")
    assert list_scored_ids(f"{data}{scored}", record) == list_scored_ids(f"{data}{scored}", [])


def test_exclude_training_images_rejects_test_split_that_equals_training_split(data):
    for split in "trainval", "test":
        create_file(data / f"ImageSets/Main/{split}.txt", "a\nb")
    with pytest.raises(CaffeError, match="trained on 2 of its 2"):
        list_scored_ids(f"{data}:test", record_training(f"{data}:trainval"))


def test_exclude_training_images_rereads_only_images_that_changed(data, monkeypatch):
    record = record_training(f"{data}:train")
    holdout = open_imdb(f"{data}:test", "")
    exclude_training_images(holdout, record)
    changed_path = create_file(holdout.examples[0].image_path, b"other content")
    read_paths = []

    def record_read(path):
        read_paths.append(path)
        return path.read_bytes()

    monkeypatch.setattr(training_images, "read_bytes", record_read)
    exclude_training_images(holdout, record)
    assert read_paths == [changed_path]


def test_exclude_from_splits_rejects_test_part_of_earlier_training(data):
    with pytest.raises(CaffeError, match="start from weights that were not trained on these"):
        exclude_from_splits(open_splits(str(data), None, ""), record_training(data))


def test_add_training_images_takes_8_characters_per_image_and_drops_subsets(data):
    (entry,) = record_training(data, record_training(f"{data}:train"))
    assert len(entry) == len("all:") + 8 * 10


def test_train_inherits_record_and_rejects_validation_on_earlier_training_images(run_command, data):
    create_labeled_images(data.with_name("more"), "xy")
    train = *TRAIN_COMMAND, "--iters", 1, "--weights"
    initial_weights = MODEL_DIRECTORY / "snap_iter_2.caffemodel"
    assert run_command(*train, initial_weights, "--imdb", data, "--output", "first")[0] == 0
    second_run = *train, "first/snap_iter_1.caffemodel", "--imdb", "more", "--output", "second"
    status, _, stderr = run_command(*second_run, "--val", f"{data}:test")
    assert status == 1
    assert "trained on 2 of its 2 images" in stderr
    assert run_command(*second_run)[0] == 0
    record = read_weights("second/snap_iter_1.caffemodel").info.training_images
    assert record == record_training("more", record_training(data))


def test_test_and_reval_score_training_images_only_on_request(run_command, tmp_path):
    imdb = "--imdb", f"{write_stored_images(tmp_path / 'data', 'abcde')}:test"
    weights = RUN_DIRECTORY / "snap_iter_1.caffemodel"
    model = "--def", MODEL_DIRECTORY / "test.prototxt", "--net", weights
    for command in ("test", *model, "--cpu", "--output", "out"), ("reval", "out"):
        status, _, stderr = run_command(*command, *imdb)
        assert status == 1
        assert "--include-trained" in stderr
        assert run_command(*command, *imdb, "--include-trained")[0] == 0


def test_eval_recall_scores_training_images_only_on_request(run_command, data):
    examples = open_imdb(str(data), "").examples
    boxes = [example.objects.boxes for example in examples]
    write_proposals("rpn.npz", examples, boxes, [[1]] * 10, record_training(data))
    command = "eval-recall", "--imdb", f"{data}:test", "--proposals", "rpn.npz"
    assert "trained on 2 of its 2 images" in run_command(*command)[2]
    assert "AverageRec: 1.000" in run_command(*command, "--include-trained")[1]


def test_stored_files_of_format_version_4_keep_their_record(run_command, tmp_path):
    """These files are never regenerated, since every later release has to read them."""
    directory = shutil.copytree(RUN_DIRECTORY, tmp_path / "v4")
    data = write_stored_images(tmp_path / "data", "abcde")
    expected = record_training(data)
    assert read_weights(directory / "snap_iter_1.caffemodel").info.training_images == expected
    assert Checkpoint.read(directory).info.training_images == expected
    assert read_training_images(directory / "detections.npz") == expected
    status, stdout, _ = run_command(
        *TRAIN_COMMAND, "--iters", 2, "--imdb", data, "--resume", directory
    )
    assert status == 0
    assert "at iteration 1" in stdout
