"""The torchvision process of `cpu startup`: DIRECTORY prepare|detect|train [ARGUMENT ...].

Only `prepare` imports caffe_lite, whose cost must not count against torchvision.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision


def prepare_files(directory: Path, model_directory: str, weights_path: str, imdb: str) -> None:
    """Write the image, caffe_lite's settings and the pickled torchvision models to `directory`."""
    from benchmarks.runners.base import Model
    from benchmarks.runners.torchvision_runners import TorchvisionDetection, TorchvisionTraining
    from caffe_lite.datasets.opening import open_imdb

    model = Model(model_directory, weights_path)
    dataset = open_imdb(imdb, "data")
    example = next(example for example in dataset.examples if example.objects)
    shutil.copy(example.image_path, directory / "image.jpg")
    (directory / "cfg.yml").write_text(
        f"TRAIN: {{SCALES: {list(model.cfg.TRAIN.SCALES)}}}\n"
        f"TEST: {{SCALES: {list(model.cfg.TEST.SCALES)}}}\n"
    )
    torch.save(TorchvisionDetection(model).faster_rcnn, directory / "detect.pt")
    training = TorchvisionTraining(model, dataset.classes)
    _, gt_boxes, labels = training.load_sample(example)
    target = {"boxes": gt_boxes, "labels": labels}
    state = training.faster_rcnn, training.optimizer, model.iter_size, target
    torch.save(state, directory / "train.pt")


def run_detection(directory: Path) -> None:
    """Load the model, and detect the objects in one image."""
    with torch.inference_mode():
        faster_rcnn = torch.load(directory / "detect.pt", weights_only=False)
        faster_rcnn([_read_bgr_image(directory)])


def run_training(directory: Path, iteration_count: str) -> None:
    """Load the model, and train it on one image."""
    faster_rcnn, optimizer, iter_size, target = torch.load(
        directory / "train.pt", weights_only=False
    )
    for _ in range(int(iteration_count)):
        optimizer.zero_grad()
        for _ in range(iter_size):
            losses = faster_rcnn([_read_bgr_image(directory)], [target])
            torch.stack(list(losses.values())).sum().backward()
        optimizer.step()


def _read_bgr_image(directory: Path) -> torch.Tensor:
    return torchvision.io.decode_image(str(directory / "image.jpg")).flip(0).float()


_ACTIONS: dict[str, Callable[..., None]] = {
    "prepare": prepare_files,
    "detect": run_detection,
    "train": run_training,
}

if __name__ == "__main__":
    _ACTIONS[sys.argv[2]](Path(sys.argv[1]), *sys.argv[3:])
