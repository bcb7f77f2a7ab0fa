"""The construction of a detector or a proposer from the files and settings that a user names."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from caffe_lite.backends.ops import Ops
from caffe_lite.config import Config
from caffe_lite.detection.detector import Detector
from caffe_lite.detection.inference.model import TrainedModel, load_model, load_rpn_model
from caffe_lite.detection.proposer import Proposer
from caffe_lite.detection.recipe import log_stored_settings
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.proto.nets import NetDefinition

log = logging.getLogger("caffe_lite")

_POLL_INTERVAL_SECONDS = 1


class ModelFiles(NamedTuple):
    """The paths of a test net and of its trained weights."""

    prototxt: str
    weights: str


@dataclass(frozen=True, kw_only=True)
class ModelLoader:
    """Everything that is needed to load a trained model onto a device.

    Attributes:
        files: The model's files.
        settings: The user's settings, which apply to the RPN as well.
        choose_device: A function from the model's final settings to the device to run on.
        wait: Whether to wait for weights that do not exist yet.
        rpn_files: The RPN that makes proposals for a Fast R-CNN net.
        classes: Class names that replace those in the weights.
        max_detections: A value that replaces TEST.MAX_DETECTIONS. 0 or less means no limit.
    """

    files: ModelFiles
    settings: UserSettings
    choose_device: Callable[[Config], Ops]
    wait: bool = False
    rpn_files: ModelFiles | None = None
    classes: Sequence[str] | None = None
    max_detections: int | None = None

    def read_model(
        self, base: Config | None = None, rpn: NetDefinition | None = None
    ) -> TrainedModel:
        """Read `files` and resolve their settings. The arguments are those of `load_model`."""
        model = load_model(
            self._read_definition(self.files),
            self.files.weights,
            base,
            cfg_file=self.settings.cfg_file,
            overrides=self.settings.overrides,
            rpn=rpn,
        )
        log_stored_settings(model.cfg, model.weights)
        return model

    def load_detector(self, features: Sequence[str] = (), base: Config | None = None) -> Detector:
        """Load `files` as a detector, with a proposer if there are `rpn_files`.

        Args:
            features: The per-RoI blobs whose rows the detections will carry.
            base: Settings that override the model's, and that the user's settings override.
        """
        rpn = self._read_rpn(self.rpn_files, base, ignore_pyramid=True) if self.rpn_files else None
        model = self.read_model(base, rpn.definition if rpn else None)
        if self.max_detections is not None:
            model.cfg.TEST.MAX_DETECTIONS = max(self.max_detections, 0)
        device = self.choose_device(model.cfg)
        proposer = Proposer.from_model(rpn, device=device) if rpn else None
        return Detector.from_model(
            model, classes=self.classes, device=device, features=features, proposer=proposer
        )

    def load_proposer(self, base: Config | None = None) -> Proposer:
        """Load `files` as an RPN. `base` is as in `load_detector`."""
        rpn = self._read_rpn(self.files, base, ignore_pyramid=False)
        return Proposer.from_model(rpn, device=self.choose_device(rpn.cfg))

    def _read_rpn(
        self, files: ModelFiles, base: Config | None, ignore_pyramid: bool
    ) -> TrainedModel:
        rpn = load_rpn_model(
            self._read_definition(files),
            files.weights,
            base,
            cfg_file=self.settings.cfg_file,
            overrides=self.settings.overrides,
            ignore_pyramid=ignore_pyramid,
        )
        log_stored_settings(rpn.cfg, rpn.weights)
        return rpn

    def _read_definition(self, files: ModelFiles) -> NetDefinition:
        """Read the prototxt and then wait for the weights, so that a bad prototxt fails at once."""
        definition = NetDefinition.read(files.prototxt)
        if self.wait and not Path(files.weights).exists():
            log.info("Waiting for %s to exist", files.weights)
            while not Path(files.weights).exists():
                time.sleep(_POLL_INTERVAL_SECONDS)
        return definition
