"""R-FCN: Faster R-CNN with position-sensitive RoI pooling in place of a per-RoI subnetwork."""

from typing import Any

from caffe_lite.detection.architectures.faster_rcnn import FasterRcnn
from caffe_lite.detection.architectures.outline import NetOutline

# The values in py-R-FCN's YAML files.
_END_TO_END_SETTINGS = {
    "EXP_DIR": "rfcn_end2end",
    "TRAIN.BG_THRESH_LO": 0.1,
    "TRAIN.RPN_PRE_NMS_TOP_N": 6000,
    "TRAIN.RPN_POST_NMS_TOP_N": 300,
}
_OHEM_SETTINGS = {"EXP_DIR": "rfcn_end2end_ohem", "TRAIN.RPN_NORMALIZE_TARGETS": True}


class Rfcn(FasterRcnn):
    """The nets that have an RPN and a PSROIPooling layer."""

    name = "rfcn"

    def matches_net(self, outline: NetOutline) -> bool:
        return outline.has_rpn and outline.has_any("PSROIPooling")

    def get_implied_settings(self, outline: NetOutline) -> dict[str, Any]:
        settings = super().get_implied_settings(outline)
        if outline.is_training and outline.is_end_to_end:
            settings |= _END_TO_END_SETTINGS
            if outline.has_any("BoxAnnotatorOHEM"):
                settings |= _OHEM_SETTINGS
        return settings
