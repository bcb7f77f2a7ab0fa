"""Small datasets and output parsing for the tests of `new` and `finetune`."""

import shlex
import shutil


def copy_labeled_photos(directory, shapes_directory, indices):
    """Copy images of the demo set with their XML files beside them, as labelImg leaves them."""
    directory.mkdir(parents=True)
    for index in indices:
        shutil.copy(shapes_directory / f"JPEGImages/{index:06d}.jpg", directory / f"é {index}.JPG")
        shutil.copy(shapes_directory / f"Annotations/{index:06d}.xml", directory / f"é {index}.xml")
    return directory


def parse_suggested_command(stdout):
    """Return the arguments of the `caffe-lite` command on the last line of `stdout`."""
    return shlex.split(stdout.splitlines()[-1])[1:]
