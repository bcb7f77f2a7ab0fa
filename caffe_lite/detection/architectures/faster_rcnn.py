"""Faster R-CNN: an RPN, alone or with a RoI head. The forks, such as PVANet, belong here too."""

from typing import Any

from caffe_lite.detection.architectures.base import Architecture
from caffe_lite.detection.architectures.outline import NetOutline

_RPN_TRAINING_SETTINGS = {
    "TRAIN.HAS_RPN": True,
    "TRAIN.IMS_PER_BATCH": 1,
    "TRAIN.PROPOSAL_METHOD": "gt",
}
RPN_ONLY_SETTINGS = _RPN_TRAINING_SETTINGS | {"TRAIN.BBOX_REG": False}
"""The settings for training an RPN without a RoI head."""
_END_TO_END_SETTINGS = _RPN_TRAINING_SETTINGS | {
    "EXP_DIR": "faster_rcnn_end2end",
    "TRAIN.BG_THRESH_LO": 0.0,
    "TEST.HAS_RPN": True,
}


class FasterRcnn(Architecture):
    """The nets that have an anchor target layer or a proposal layer."""

    name = "faster_rcnn"

    def matches_net(self, outline: NetOutline) -> bool:
        return outline.has_rpn

    def get_implied_settings(self, outline: NetOutline) -> dict[str, Any]:
        if outline.is_end_to_end:
            return dict(_END_TO_END_SETTINGS)
        if outline.has_any("AnchorTargetLayer"):
            return dict(RPN_ONLY_SETTINGS)
        return {} if outline.is_training else {"TEST.HAS_RPN": True}
