"""The order of a net's classes when training continues from stored weights."""

import numpy as np
import pytest

import caffe_lite as caffe
from caffe_lite.detection.snapshots import Checkpoint
from caffe_lite.detection.workflows.alternating import AlternatingTrainer
from caffe_lite.proto.weights import read_weights, write_weights
from caffe_lite.structures.class_names import VOC_CLASSES

from support.detectors import write_one_image_dataset
from support.nets import get_param_blobs, randomize_blobs
from support.recipes import create_trainer, write_recipe


def make_weights(directory, output_count, stored_classes=()):
    model = write_recipe(directory, "end2end", class_count=output_count)
    net = caffe.Net(model / "test.prototxt", caffe.TEST)
    randomize_blobs(get_param_blobs(net), scale=0.01)
    net.info.classes = list(stored_classes)
    return net.get_weights()


@pytest.fixture
def make_trainer(tmp_path):
    def create_with_defaults(data_classes, output_count, **options):
        model = write_recipe(tmp_path / "model", "end2end", class_count=output_count)
        dataset = write_one_image_dataset(tmp_path / "data", data_classes)
        return create_trainer(model, dataset, **options)

    return create_with_defaults


@pytest.mark.parametrize("reinit", [False, True])
@pytest.mark.parametrize(
    ("data_classes", "output_count"), [(["nut", "bolt"], 3), (["nut"], 3), (["dog", "gnu"], 21)]
)
def test_trainer_rejects_loaded_head_without_names(
    make_trainer, tmp_path, data_classes, output_count, reinit
):
    weights = make_weights(tmp_path / "old", output_count)
    with pytest.raises(caffe.CaffeError, match=r"holds no class names.*--classes"):
        make_trainer(data_classes, output_count, weights=weights, reinit=reinit)


def test_trainer_rejects_a_voc_sized_head_that_learned_only_its_first_outputs(
    make_trainer, tmp_path
):
    weights = make_weights(tmp_path / "old", 21)
    (regressor,) = (layer for layer in weights.layers if layer.name == "bbox_pred")
    regressor.blobs[1][12:] = 0
    with pytest.raises(caffe.CaffeError, match="--classes"):
        make_trainer(["dog", "cat"], 21, weights=weights)


def test_trainer_rejects_unnamed_weights_when_only_the_regressor_is_loaded(make_trainer, tmp_path):
    weights = make_weights(tmp_path / "old", 3)
    weights.layers = [layer for layer in weights.layers if layer.name != "cls_score"]
    with pytest.raises(caffe.CaffeError, match="--classes"):
        make_trainer(["nut", "bolt"], 3, weights=weights)


@pytest.mark.parametrize(
    ("data_classes", "output_count", "classes", "expected"),
    [
        (["nut", "bolt"], 3, ["nut", "bolt"], ["nut", "bolt"]),
        (["bolt"], 3, ["nut", "bolt"], ["nut", "bolt"]),
        (["nut"], 2, None, ["nut"]),
        (["dog", "cat"], 21, None, list(VOC_CLASSES)),
    ],
)
def test_trainer_keeps_the_order_of_an_unnamed_head(
    make_trainer, tmp_path, data_classes, output_count, classes, expected
):
    weights = make_weights(tmp_path / "old", output_count)
    trainer = make_trainer(data_classes, output_count, weights=weights, classes=classes)
    assert trainer.solver.net.info.classes == expected


@pytest.mark.parametrize("classes", [["nut", "bolt"], ["nut", "bolt", "axle"]])
def test_trainer_carries_unnamed_rows_into_a_larger_head(make_trainer, tmp_path, classes):
    weights = make_weights(tmp_path / "old", 3)
    trainer = make_trainer(["axle", "bolt", "nut"], 4, weights=weights, classes=classes)
    assert trainer.classes == ["nut", "bolt", "axle"]
    (stored_layer,) = (layer for layer in weights.layers if layer.name == "cls_score")
    actual = trainer.solver.net.params["cls_score"][0].data
    np.testing.assert_array_equal(actual[:3], stored_layer.blobs[0])


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["nut", "blot"], "lacks these classes of the data: bolt"),
        (["nut", "bolt", "axle"], "names 3 classes, but the net scores 2"),
        (["nut", "Nut"], "twice"),
        (["__background__", "nut"], "no background"),
        (["bolt", "nut"], "its classes are nut, bolt, but --classes has another order"),
    ],
)
def test_trainer_rejects_invalid_classes(make_trainer, tmp_path, classes, message):
    weights = make_weights(tmp_path / "old", 3, ["nut", "bolt"])
    with pytest.raises(caffe.CaffeError, match=message):
        make_trainer(["nut", "bolt"], 3, weights=weights, classes=classes)


def test_resume_accepts_only_the_runs_order(make_trainer):
    classes = ["nut", "bolt"]
    resume = Checkpoint.read(make_trainer(classes, 3, classes=classes).train(0)[-1])
    assert make_trainer(classes, 3, resume=resume, classes=classes).classes == classes
    with pytest.raises(caffe.CaffeError, match="another order"):
        make_trainer(classes, 3, resume=resume, classes=classes[::-1])


def test_train_command_records_classes_in_the_snapshot(run_command, tmp_path):
    write_weights("old.caffemodel", make_weights(tmp_path / "model", 3))
    write_one_image_dataset(tmp_path / "data", ["nut", "bolt"])
    arguments = "--solver model/solver.prototxt --imdb data:trainval --weights old.caffemodel"
    run_command(
        "train", *arguments.split(), "--classes", "nut,bolt", "--iters", 0, "--output", "out"
    )
    (path,) = (tmp_path / "out").glob("*.caffemodel")
    assert read_weights(path).info.classes == ["nut", "bolt"]


def test_alternating_training_keeps_the_order_through_all_stages(tmp_path):
    model = write_recipe(tmp_path / "model", "alt_opt", class_count=3)
    dataset = write_one_image_dataset(tmp_path / "data", ["nut", "bolt"])
    trainer = AlternatingTrainer(model, dataset, caffe.Config(), [1] * 4, classes=["nut", "bolt"])
    final_path = trainer.run_stages(tmp_path / "out", "tiny")
    assert read_weights(final_path).info.classes == ["nut", "bolt"]
