"""The extension point through which a higher package takes part in building and running nets."""

from collections.abc import Mapping

from caffe_lite.backends.device import Shape
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph, Value


class NetExtension:
    """Hooks that every net and solver calls. Each does nothing unless it is overridden."""

    def complete_settings(self, context: Context, definition: NetDefinition) -> None:
        """Edit `context.cfg` before the graph is built, for a net that was passed no settings."""

    def refresh_shared_settings(self, context: Context) -> None:
        """Update `context.cfg` before each use of a net that shares the process-wide settings."""

    def check_graph(self, graph: Graph, shapes: Mapping[Value, Shape]) -> None:
        """Log a warning or raise a CaffeError about the graph of a new net."""

    def check_training_graph(self, graph: Graph, shapes: Mapping[Value, Shape]) -> None:
        """Log a warning or raise a CaffeError about the graph that a new solver will train."""


extensions: list[NetExtension] = []
"""The registered extensions. `caffe_lite/__init__.py` adds the one for detectors."""
