"""py-faster-rcnn's `fast_rcnn.test`."""

import copy
from dataclasses import dataclass

import numpy as np

from caffe_lite.config import Config
from caffe_lite.detection.architectures.checkout_settings import sync_script_config
from caffe_lite.detection.architectures.checks.geometry import check_geometry
from caffe_lite.detection.inference.predictor import RoIPredictor
from caffe_lite.detection.recipe import configure
from caffe_lite.errors import CaffeError
from caffe_lite.proto.schema import TEST
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.net import Net


@dataclass
class _DetectionCache:
    """What `im_detect` keeps between calls for one net."""

    predictor: RoIPredictor | None = None
    cfg: Config | None = None
    cfg_sources: object = None
    """The net's assigned settings and model info when `cfg` was derived from them."""


def im_detect(
    net: Net, im: np.ndarray, boxes: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Run a detector on one image. The net's blobs hold that pass afterward.

    As in `Detector`, the settings that the script has not set follow from the net and its weights.

    Args:
        im: An (H, W, 3) image in BGR order.
        boxes: (R, 4) proposals. A net with an RPN ignores them.

    Returns:
        scores: (R, K) class probabilities.
        boxes: (R, 4K) predicted boxes, in the pixels of `im`.
    """
    cache = net.graph.analyses.setdefault(_DetectionCache, _DetectionCache())
    script_cfg = net.cfg
    sync_script_config(script_cfg)
    net.context.cfg = _get_detection_settings(net, cache)
    try:
        if cache.predictor is None:
            cache.predictor = RoIPredictor(net)
        return cache.predictor.score_rois(im, boxes if cache.predictor.needs_proposals else None)
    finally:
        net.context.cfg = script_cfg


def _get_detection_settings(net: Net, cache: _DetectionCache) -> Config:
    sources = (net.cfg.get_assigned_values(), net.info)
    if cache.cfg is None or cache.cfg_sources != sources:
        if net.info.rpn_stds:
            raise CaffeError(
                "the RPN of these weights predicts normalized deltas, which im_detect does not "
                "support; use caffe_lite.Detector"
            )
        check_geometry(net.graph, net.info, "the caffemodel")
        cache.cfg = configure(net.graph.definition, TEST, Weights([], net.info), base=net.cfg)
        cache.cfg_sources = copy.deepcopy(sources)
    return cache.cfg
