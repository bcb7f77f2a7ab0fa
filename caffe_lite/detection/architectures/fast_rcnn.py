"""Fast R-CNN: a RoI head on proposals that are computed outside the net."""

from typing import Any

from caffe_lite.detection.architectures.analysis.blobs import DetectorBlobs
from caffe_lite.detection.architectures.base import Architecture
from caffe_lite.detection.architectures.layer_types import ROI_POOLING_TYPES
from caffe_lite.detection.architectures.outline import NetOutline
from caffe_lite.errors import CaffeError
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.graph import Graph


class FastRcnn(Architecture):
    """The nets that have RoI pooling but no RPN."""

    name = "fast_rcnn"

    def matches_net(self, outline: NetOutline) -> bool:
        return outline.has_roi_pooling and not outline.has_rpn

    def get_implied_settings(self, outline: NetOutline) -> dict[str, Any]:
        poolers = [layer for layer in outline.layers if layer.type in ROI_POOLING_TYPES]
        if outline.is_training or not poolers:
            return {}
        # Only ROIPooling rounds RoIs to feature map cells, which makes similar RoIs duplicates.
        if any(layer.type != "ROIPooling" for layer in poolers):
            return {"DEDUP_BOXES": 0.0}
        return {"DEDUP_BOXES": max(layer.roi_pooling_param.spatial_scale for layer in poolers)}

    def check_weights(self, graph: Graph, blobs: DetectorBlobs, weights: Weights) -> None:
        """Raise CaffeError if the weights may be the MATLAB release's and no setting decides it."""
        has_4d_rois = len(graph.declared_shapes.get(blobs.rois.name, ())) == 4
        # A caffemodel lists its training net's layers, and the MATLAB release has no Python layer.
        has_python_layer = any(layer.type == "Python" for layer in weights.layers)
        if not has_4d_rois or has_python_layer or weights.info.classes:
            return
        if "MATLAB_BOXES" not in graph.context.cfg.get_assigned_values():
            raise CaffeError(
                f"{graph.definition.location.path}: input '{blobs.rois.name}' is 4-D, as in the "
                f"MATLAB release, and {weights.origin} does not record which box arithmetic and "
                "pixel means it was trained with. For that release's weights, --set MATLAB_BOXES "
                "True IMAGE_MEANS mean_image.mat (or that training's means); for others, --set "
                "MATLAB_BOXES False"
            )
