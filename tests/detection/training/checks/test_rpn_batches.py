"""The check that a net with an RPN supports several images per pass."""

import pytest

import caffe_lite as caffe

from support.detectors import copy_tiny_model, create_tiny_trainer, write_single_class_voc
from support.nets import format_python_layer

USER_LAYERS = """
    import caffe

    class SingleImageLayer(caffe.Layer):
        def forward(self, bottom, top):
            self.shapes = [blob.shape for blob in bottom]

    class BatchLayer(SingleImageLayer):
        takes_batches = True
"""
FIRST_CONVOLUTION = 'layer {\n  name: "conv1"'


@pytest.fixture
def make_trainer(write_file, tmp_path):
    write_file("shape_recorders.py", USER_LAYERS)
    data_directory = write_single_class_voc(tmp_path / "data")

    def create_with_defaults(*net_edits, batch_size=2):
        solver_path = copy_tiny_model(tmp_path, train=net_edits) / "solver.prototxt"
        overrides = "TRAIN.SCALES", 64, "TRAIN.IMS_PER_BATCH", batch_size
        return create_tiny_trainer(data_directory, tmp_path, *overrides, solver=solver_path)

    return create_with_defaults


def make_user_layer_edit(class_name, bottoms):
    user_layer = format_python_layer(f"shape_recorders.{class_name}", bottoms, "", "")
    return FIRST_CONVOLUTION, user_layer + FIRST_CONVOLUTION


def test_check_rejects_user_layer_that_reads_labels_without_takes_batches(make_trainer):
    with pytest.raises(caffe.CaffeError, match=r"prototxt:\d+: layer 'sink': .* takes_batches"):
        make_trainer(make_user_layer_edit("SingleImageLayer", "gt_boxes"))


@pytest.mark.parametrize(
    ("class_name", "bottoms"), [("BatchLayer", "gt_boxes im_info"), ("SingleImageLayer", "data")]
)
def test_check_accepts_user_layer_that_takes_batches_or_reads_no_labels(
    make_trainer, class_name, bottoms
):
    solver = make_trainer(make_user_layer_edit(class_name, bottoms)).solver
    solver.step(1)
    assert solver.net.layer_dict["sink"].shapes[-1][:2] == (2, 3)


def test_check_rejects_reshape_that_merges_images(make_trainer):
    with pytest.raises(caffe.CaffeError, match="'rpn_cls_score_reshape': the first dim is 1"):
        make_trainer(("dim: 0 dim: 2", "dim: 1 dim: 2"))


def test_check_rejects_fewer_rois_than_images(make_trainer):
    with pytest.raises(caffe.CaffeError, match="64 RoIs, too few"):
        make_trainer(batch_size=65)
