"""torchvision's Faster R-CNN on ResNet-18 up to layer3, trained on the CPU for a fixed time."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

from benchmarks.runners.torchvision_builder import to_exclusive_boxes
from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.datasets.opening import open_splits
from caffe_lite.evaluation.evaluator import evaluate_detections
from caffe_lite.imaging.codecs import read_image
from caffe_lite.structures.detections import Detection

_LEARNING_RATE = 0.005
_WARM_UP_ITERATIONS = 100


def train_and_evaluate(data: Path, seconds: float) -> tuple[float, int]:
    """Return VOC 2007's mAP on the test split, and the number of iterations that fit `seconds`."""
    torch.manual_seed(0)
    splits = open_splits(str(data), None, "")
    classes = splits.train.classes
    model = _build_model(len(classes) + 1)
    iteration_count = _train_model(model, splits.train, seconds)
    model.eval()
    with torch.inference_mode():
        detections = [_detect_objects(model, example, classes) for example in splits.test.examples]
    evaluation = evaluate_detections(splits.test, detections, classes)
    return evaluation.compute_mean_ap(True) or 0, iteration_count


def _build_model(class_count: int) -> Any:
    resnet = torchvision.models.resnet18(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    resnet.load_state_dict(load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors")))
    backbone = torch.nn.Sequential(*list(resnet.children())[:7])
    backbone[:5].requires_grad_(False)
    backbone.out_channels = 256
    # The default RoI counts are meant for a GPU, and would halve the number of iterations.
    model = FasterRCNN(
        backbone,
        class_count,
        min_size=480,
        max_size=800,
        rpn_anchor_generator=AnchorGenerator(((32, 64, 128, 256),), ((0.5, 1, 2),)),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 7, 2),
        rpn_post_nms_top_n_train=300,
        rpn_post_nms_top_n_test=300,
        box_batch_size_per_image=128,
        box_nms_thresh=0.3,
    )
    return model.to(memory_format=torch.channels_last)


def _train_model(model: Any, dataset: Dataset, seconds: float) -> int:
    """Run SGD with a warm-up and a cosine schedule over the time, and return the iterations."""
    rng = np.random.default_rng(0)
    trainable = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.SGD(
        trainable, _LEARNING_RATE, momentum=0.9, weight_decay=1e-4, fused=True
    )
    start_time = time.monotonic()
    iteration = 0
    epoch_indices: list[int] = []
    while (progress := (time.monotonic() - start_time) / seconds) < 1:
        epoch_indices = epoch_indices or rng.permutation(len(dataset.examples)).tolist()
        example = dataset.examples[epoch_indices.pop()]
        image, target = _load_sample(example, dataset.classes, is_flipped=rng.random() < 0.5)
        iteration += 1
        warm_up = min(iteration / _WARM_UP_ITERATIONS, 1)
        cosine = (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * warm_up * cosine
        optimizer.zero_grad()
        torch.stack(list(model([image], [target]).values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(trainable, 10)
        optimizer.step()
    return iteration


def _detect_objects(model: Any, example: Example, classes: list[str]) -> list[Detection]:
    (output,) = model([_read_rgb_image(example)])
    columns = (output[key].tolist() for key in ("labels", "scores", "boxes"))
    return [
        Detection(classes[class_id - 1], class_id, score, (x1, y1, x2 - 1, y2 - 1))
        for class_id, score, (x1, y1, x2, y2) in zip(*columns)
    ]


def _read_rgb_image(example: Example) -> Any:
    return torch.from_numpy(read_image(example.image_path)).permute(2, 0, 1).flip(0) / 255


def _load_sample(
    example: Example, classes: list[str], *, is_flipped: bool
) -> tuple[Any, dict[str, Any]]:
    assert example.objects is not None
    image = _read_rgb_image(example)
    is_used = ~example.objects.difficult
    boxes = torch.from_numpy(to_exclusive_boxes(example.objects.boxes[is_used]))
    if is_flipped:
        image = image.flip(2)
        boxes[:, [0, 2]] = image.shape[2] - boxes[:, [2, 0]]
    labels = torch.from_numpy(example.objects.get_class_ids(classes)[is_used]).long()
    return image, {"boxes": boxes, "labels": labels}
