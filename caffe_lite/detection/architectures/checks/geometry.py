"""The check that a net has the anchors and RoI pooling that its weights were trained with."""

from caffe_lite.proto.model_info import ModelInfo
from caffe_lite.runtime.graph import Graph


def check_geometry(graph: Graph, info: ModelInfo, origin: str) -> None:
    """Raise CaffeError at a layer whose geometry is not among those that `info` records.

    Args:
        graph: A training net or a test net.
        info: The metadata of the weights. If it records no geometry, any net passes.
        origin: The path of the weights, for the message.
    """
    for node in graph.nodes:
        layer_info = ModelInfo()
        node.layer.record_training_info(layer_info)
        for category, (geometry,) in layer_info.geometry.items():
            trained_geometries = info.geometry.get(category, [geometry])
            if geometry not in trained_geometries:
                raise node.create_error(
                    f"the {category} are {geometry}, but {origin} was trained with "
                    f"{' and '.join(trained_geometries)}. Use the net that belongs to these "
                    "weights, or edit this layer to match"
                )
