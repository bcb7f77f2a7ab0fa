"""Loading the graph of a net or solver prototxt, for `inspect`, `draw` and `time`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from caffe_lite.backends.device import Shape
from caffe_lite.detection.recipe import infer_phase
from caffe_lite.detection.workflows.user_settings import UserSettings
from caffe_lite.fileio.package_data import find_model_file
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.text import is_solver_file
from caffe_lite.proto.weights import Weights
from caffe_lite.runtime.context import Context
from caffe_lite.runtime.graph import Graph
from caffe_lite.solver.settings import check_solver_settings


@dataclass(frozen=True)
class NetSource:
    """A prototxt, and the user's choices for building its net."""

    path: PathLike
    """A net, or a solver whose training net is meant."""
    phase: int | None = None
    """None selects TRAIN for a solver or a net with a loss, and otherwise TEST."""
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    """Replacements for the declared shapes of inputs and of data layers' tops."""
    settings: UserSettings = field(default_factory=UserSettings)


def load_graph(
    source: NetSource,
    *,
    lenient: bool = False,
    import_layers: bool = True,
    weights: Weights | None = None,
) -> Graph:
    """Read and build the graph of `source`.

    Args:
        source: The prototxt and the user's choices.
        lenient: Whether to collect the net's errors in `Graph.errors` instead of raising them.
        import_layers: Whether to import the user's Python layers, which runs their code.
        weights: Weights whose stored settings apply.
    """
    solver = None
    if is_solver_file(find_model_file(source.path)):
        solver = SolverDefinition.read(source.path)
        check_solver_settings(solver)
        definition = solver.net
        state = solver.message.train_state
    else:
        definition = NetDefinition.read(source.path)
        state = None
    phase = source.phase
    if phase is None:
        phase = TRAIN if solver else infer_phase(definition)
    cfg = source.settings.configure(solver or definition, phase, weights)
    context = Context(phase, cfg, imports_user_code=import_layers)
    return Graph(definition, context, state, lenient=lenient)
