"""The runners for torchvision, written to avoid needless copies and synchronization."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.runners.base import Model
from benchmarks.runners.torchvision_builder import build_faster_rcnn, to_exclusive_boxes
from benchmarks.runners.torchvision_modules import Stage
from caffe_lite.datasets.dataset import Example
from caffe_lite.imaging.codecs import read_image
from caffe_lite.imaging.prefetch import prefetch


class _TorchvisionRunner:
    def __init__(self, model: Model, device: str, precision: str, *, is_training: bool) -> None:
        self.device = torch.device(device)
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        torch.backends.cudnn.allow_tf32 = precision != "fp32"
        torch.backends.cuda.matmul.allow_tf32 = precision != "fp32"
        self.faster_rcnn = build_faster_rcnn(
            model, self.device, self.dtype, is_training=is_training
        )

    def set_variant(self, variant: str) -> None:
        """Switch every Stage to "eager", "fused" or "compiled"."""
        for module in self.faster_rcnn.modules():
            if isinstance(module, Stage):
                module.variant = variant

    def _upload_image(self, pixels: Any) -> Any:
        """Upload (H, W, 3) bytes as (3, H, W) float32. The model resizes them on the device."""
        return pixels.to(self.device, non_blocking=True).permute(2, 0, 1).float()


class TorchvisionDetection(_TorchvisionRunner):
    """A `DetectionRunner`."""

    def __init__(self, model: Model, device: str = "cpu", precision: str = "fp32") -> None:
        super().__init__(model, device, precision, is_training=False)

    def detect_objects(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """Return the (D, 4) "boxes", the (D,) "labels" and the (D,) "scores" on the host."""
        with torch.inference_mode():
            (detections,) = self.faster_rcnn([self._upload_image(torch.from_numpy(image))])
            return {name: values.cpu().numpy() for name, values in detections.items()}

    def count_detections(self, image: np.ndarray) -> int:
        return len(self.detect_objects(image)["boxes"])

    def get_roi_count(self) -> int:
        return int(self.faster_rcnn.roi_heads.box_roi_pool.roi_count)


class TorchvisionTraining(_TorchvisionRunner):
    """A `TrainingRunner` with a fused optimizer, which decodes images ahead on threads."""

    def __init__(
        self, model: Model, classes: list[str], device: str = "cpu", precision: str = "fp32"
    ) -> None:
        super().__init__(model, device, precision, is_training=True)
        self._classes = classes
        self._iter_size = model.iter_size
        solver = model.solver.message
        trainable = [weights for weights in self.faster_rcnn.parameters() if weights.requires_grad]
        sgd = partial(torch.optim.SGD, momentum=solver.momentum)
        create_optimizer = torch.optim.Adam if solver.type == "Adam" else sgd
        self.optimizer = create_optimizer(
            trainable, solver.base_lr, weight_decay=solver.weight_decay, fused=True
        )
        self._samples: Iterator[list[Any]] = iter(())

    def set_examples(self, examples: Sequence[Example]) -> None:
        futures = prefetch(itertools.cycle(examples), self.load_sample)
        self._samples = (future.result() for future in futures)

    def run_iterations(self, iteration_count: int) -> None:
        uses_autocast = self.dtype == torch.bfloat16
        for _ in range(iteration_count):
            self.optimizer.zero_grad()
            for pixels, gt_boxes, labels in itertools.islice(self._samples, self._iter_size):
                target = {
                    "boxes": gt_boxes.to(self.device, non_blocking=True),
                    "labels": labels.to(self.device, non_blocking=True),
                }
                with torch.autocast(self.device.type, torch.bfloat16, enabled=uses_autocast):
                    losses = self.faster_rcnn([self._upload_image(pixels)], [target])
                loss: Any = sum(losses.values())
                (loss / self._iter_size).backward()
            self.optimizer.step()

    def load_sample(self, example: Example) -> list[Any]:
        """Return the (H, W, 3) uint8 image, (G, 4) boxes and (G,) labels as host tensors."""
        assert example.objects is not None
        labels = example.objects.get_class_ids(self._classes).astype(np.int64)
        arrays = read_image(example.image_path), to_exclusive_boxes(example.objects.boxes), labels
        tensors = [torch.from_numpy(array) for array in arrays]
        if self.device.type == "cuda":
            return [tensor.pin_memory() for tensor in tensors]
        return tensors
