"""Defaults that a training run adapts to its data: mirroring, pixel range and detection limits."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from caffe_lite.config import Config
from caffe_lite.datasets.dataset import Dataset, Example
from caffe_lite.datasets.mirroring.decision import find_mirror_conflict, log_mirroring_decision
from caffe_lite.detection.training.pixel_range import fit_pixel_range
from caffe_lite.evaluation.detection_limits import raise_test_limits
from caffe_lite.imaging.intensity import PixelRange
from caffe_lite.ranks import world
from caffe_lite.structures.class_names import COCO_CLASSES, VOC_CLASSES


def should_mirror_images(dataset: Dataset) -> bool:
    """Return whether mirroring preserves the labels of `dataset`, and log a measured decision."""
    if set(dataset.classes) in (set(VOC_CLASSES), set(COCO_CLASSES)):
        return True  # The published recipes mirror these datasets.
    conflict = find_mirror_conflict(dataset)
    log_mirroring_decision(conflict)
    return conflict is None


class DataDefaults:
    """The defaults that suit a training set.

    Those that require decoding images are measured once, when first needed, so runs on the same
    images can share an instance.
    """

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def adapt_settings(
        self,
        cfg: Config,
        validation_examples: Sequence[Example] = (),
        resumed_settings: Mapping[str, Any] | None = None,
    ) -> Config:
        """Return a copy of `cfg` in which the defaults that do not suit the data are replaced.

        The user's settings stay. Settings that come from the initial weights were meant for other
        data, so they count as defaults. All ranks must call this.

        Args:
            cfg: The run's settings.
            validation_examples: More images that the detection limits must allow for.
            resumed_settings: The settings of a resumed run, which keeps its earlier decisions.
        """
        user_keys = cfg.get_explicit_keys() | set(cfg.get_checkout_keys())
        examples = [*self._dataset.examples, *validation_examples]
        changes: dict[str, Any] = dict(raise_test_limits(cfg, examples, user_keys))
        if "TRAIN.USE_FLIPPED" not in cfg.get_assigned_values():
            if resumed_settings is None:
                use_flipped = self._use_flipped
            else:
                use_flipped = resumed_settings.get("TRAIN.USE_FLIPPED", True)
            if not use_flipped:
                changes["TRAIN.USE_FLIPPED"] = False
        if "PIXEL_RANGE" not in user_keys:
            if resumed_settings is None:
                pixel_range = self._pixel_range
            else:
                pixel_range = resumed_settings.get("PIXEL_RANGE")
            if pixel_range:
                changes["PIXEL_RANGE"] = pixel_range
        adapted_cfg = cfg.copy()
        adapted_cfg.update(changes)
        return adapted_cfg

    @cached_property
    def _use_flipped(self) -> bool:
        return world.run_on_main_rank(lambda: should_mirror_images(self._dataset))

    @cached_property
    def _pixel_range(self) -> PixelRange | None:
        return world.run_on_main_rank(lambda: fit_pixel_range(self._dataset.examples))
