"""The detector features that apply to every `caffe.Net` and solver.

`import caffe_lite` imports this module, so it must not import OpenCV, SciPy or Numba.
"""

from collections.abc import Mapping

from caffe_lite.backends.device import Shape
from caffe_lite.detection.architectures.checkout_settings import (
    apply_checkout_edits,
    sync_script_config,
)
from caffe_lite.detection.architectures.checks.alignment import (
    check_strides,
    warn_about_shifted_crops,
)
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.extensions import NetExtension
from caffe_lite.runtime.graph import Graph, Value


class DetectorExtension(NetExtension):
    """The settings of a py-faster-rcnn checkout, and the checks of feature map geometry."""

    def complete_settings(self, context: Context, definition: NetDefinition) -> None:
        apply_checkout_edits(context.cfg, definition, context.phase)

    def refresh_shared_settings(self, context: Context) -> None:
        sync_script_config(context.cfg)

    def check_graph(self, graph: Graph, shapes: Mapping[Value, Shape]) -> None:
        warn_about_shifted_crops(graph, shapes)

    def check_training_graph(self, graph: Graph, shapes: Mapping[Value, Shape]) -> None:
        check_strides(graph, shapes)
