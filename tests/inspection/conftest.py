import pytest

from caffe_lite.backends import get_cpu_ops

from support.detectors import create_tiny_trainer
from support.inspection import SMALL_SETTINGS, write_labeled_image


@pytest.fixture(scope="session")
def image_path(tmp_path_factory):
    """The only image of a VOC dataset."""
    return write_labeled_image(tmp_path_factory.mktemp("voc"))


@pytest.fixture(scope="session")
def snapshot_path(image_path, tmp_path_factory):
    """The tiny net's weights after two iterations on `image_path`."""
    output_directory = tmp_path_factory.mktemp("run")
    trainer = create_tiny_trainer(
        image_path.parents[1], output_directory, *SMALL_SETTINGS, device=get_cpu_ops()
    )
    return trainer.train(2)[-1]
