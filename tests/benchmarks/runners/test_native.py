"""The runners for caffe_lite."""

from benchmarks.runners.base import Model
from benchmarks.runners.native import NativeTraining
from caffe_lite.backends import get_cpu_ops
from caffe_lite.datasets.opening import open_directory_split
from caffe_lite.datasets.synthetic import write_shapes_dataset

from support.paths import TINY_MODEL_DIRECTORY


def test_training_feeds_examples_to_net_in_requested_order(trained_weights, tmp_path):
    """Each image has a different width, which identifies it in the net's input."""
    widths = [96, 112, 128, 144, 160]
    sizes = [(96, width) for width in [*widths, 96]]
    write_shapes_dataset(tmp_path, train_count=len(widths), test_count=1, sizes=sizes)
    dataset = open_directory_split(tmp_path, "trainval")
    model = Model(TINY_MODEL_DIRECTORY, trained_weights, ["TRAIN.SCALES", "[96]"])
    runner = NativeTraining(model, dataset, get_cpu_ops())
    runner.set_examples([dataset.examples[index] for index in (3, 0, 0, 4)])
    input_widths = []
    for _ in range(6):
        runner.run_iterations(1)
        input_widths.append(runner.solver.net.blobs["data"].width)
    assert input_widths == [144, 96, 96, 160, 144, 96]
