"""The functions of pycaffe's `caffe.draw`."""

from pathlib import Path
from typing import Any

from caffe_lite import config
from caffe_lite.detection.recipe import configure
from caffe_lite.errors import CaffeError, format_list
from caffe_lite.fileio.paths import PathLike
from caffe_lite.fileio.writing import write_file
from caffe_lite.inspection.diagram import DIRECTIONS, format_dot_source, render_diagram
from caffe_lite.inspection.summary import summarize_net
from caffe_lite.proto.locations import locate_fields
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import PHASE_NAMES, TEST, TRAIN, NetParameter
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph


def draw_net(
    net_parameter: Any, rankdir: str, ext: str = "png", phase: int | str | None = None
) -> bytes:
    """Draw a net. Errors in it are marked rather than raised, and no Python layer is imported.

    Args:
        net_parameter: A NetParameter message.
        rankdir: The direction in which data flows: TB, LR, BT or RL.
        ext: The file format: svg, png, pdf, jpg or dot.
        phase: TRAIN or TEST, as a number or a name. None draws the layers of both.

    Returns:
        The contents of the image file.
    """
    if rankdir not in DIRECTIONS:
        raise CaffeError(f"rankdir must be one of {format_list(DIRECTIONS)}, not {rankdir!r}")
    if phase not in (None, TRAIN, TEST, *PHASE_NAMES):
        raise CaffeError(f"phase must be TRAIN, TEST or None, not {phase!r}")
    message = NetParameter()
    message.CopyFrom(net_parameter)
    for layer in (*message.layer, *message.layers):
        layer.ClearField("blobs")
    definition = NetDefinition(message, locate_fields(str(message), "net"))
    phases = []
    for phase_number, phase_name in enumerate(PHASE_NAMES):
        if phase in (None, phase_number, phase_name):
            cfg = configure(definition, phase_number, base=config.cfg)
            context = Context(phase_number, cfg, imports_user_code=False)
            graph = Graph(definition, context, lenient=True)
            phases.append((graph, summarize_net(graph)))
    return render_diagram(format_dot_source(phases, rankdir), ext)


def draw_net_to_file(
    net_parameter: Any, filename: PathLike, rankdir: str = "LR", phase: int | str | None = None
) -> None:
    """Write the result of `draw_net` to `filename`, in the format of its suffix."""
    write_file(filename, draw_net(net_parameter, rankdir, Path(filename).suffix[1:], phase))
