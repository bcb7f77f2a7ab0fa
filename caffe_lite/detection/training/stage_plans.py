"""The stages of one alternating run: their solvers and settings, their checks, and their record."""

import glob
import itertools
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffe_lite.config import Config
from caffe_lite.detection.architectures.spec import analyze_graph
from caffe_lite.detection.training.checks.class_counts import check_class_counts
from caffe_lite.detection.training.checks.net_checks import build_training_graph
from caffe_lite.detection.training.run_record import describe_differences, get_solver_fields
from caffe_lite.detection.training.snapshot_files import get_snapshot_name
from caffe_lite.detection.training.stages import Stage
from caffe_lite.errors import CaffeError
from caffe_lite.fileio.reading import read_text
from caffe_lite.fileio.writing import write_file
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.runtime.graph import Graph

_RECORD_FILE = "alt_opt.json"
_LOCATION_KEYS = frozenset(
    ["ROOT_DIR", "DATA_DIR", "MODELS_DIR", "GPU_ID", "EXP_DIR", "train_net", "net", "weights"]
)
"""The settings and solver fields that may change between two commands of one run."""


@dataclass
class StagePlan:
    """A stage with the solver, settings and length that it has in this run."""

    stage: Stage
    solver: SolverDefinition
    cfg: Config
    iterations: int

    @property
    def snapshot_stem(self) -> str:
        """The name of the stage's snapshots, up to the iteration."""
        return Path(get_snapshot_name(self.solver, self.cfg, "iter_")).stem

    @property
    def weights_name(self) -> str:
        """The file name of the stage's final snapshot."""
        return f"{self.snapshot_stem}{self.iterations}.caffemodel"

    @property
    def proposals_name(self) -> str:
        """The file name of an RPN stage's proposals."""
        return f"{self.snapshot_stem}{self.iterations}_proposals.npz"

    def find_snapshots(self, directory: Path) -> dict[int, Path]:
        """Return the stage's weights files in `directory`, by iteration."""
        snapshots = {}
        for path in directory.glob(f"{glob.escape(self.snapshot_stem)}*.caffemodel"):
            iteration = path.stem.removeprefix(self.snapshot_stem)
            if iteration.isdecimal():
                snapshots[int(iteration)] = path
        return snapshots

    def find_intermediate_snapshots(self, directory: Path) -> list[Path]:
        """Return the weights files from before the stage's end, in order."""
        snapshots = sorted(self.find_snapshots(directory).items())
        return [path for iteration, path in snapshots if iteration < self.iterations]


def check_stage_nets(
    plans: Sequence[StagePlan], classes: list[str], rpn_test_net: NetDefinition
) -> None:
    """Raise if the stages' nets do not suit their roles, the data's `classes`, or each other."""
    graphs = [_build_stage_graph(plan) for plan in plans]
    error_lines: list[str] = []
    for graph in graphs:
        try:
            check_class_counts(graph, classes)
        except CaffeError as error:
            error_lines += str(error).splitlines()
    if error_lines:  # All stages list the same lines of the test net.
        raise CaffeError("\n".join(dict.fromkeys(error_lines)))
    _check_rpn_is_frozen(graphs[-1], rpn_test_net)
    _check_snapshot_prefixes(plans)


def update_stage_record(
    plans: Sequence[StagePlan], directory: Path, inputs: Mapping[str, Any]
) -> None:
    """Write what determines each stage's result to alt_opt.json. See docs/recipes.md.

    Args:
        plans: The stages.
        directory: The run's output directory.
        inputs: The entries that all stages share.

    Raises:
        CaffeError: `directory` holds a snapshot of a stage whose recorded entries differ.
    """
    path = directory / _RECORD_FILE
    try:
        stored_records = dict(json.loads(read_text(path))) if path.exists() else {}
    except (ValueError, TypeError):
        raise CaffeError(f"{path}: this record of the run is damaged") from None

    records = {}
    shared_entries = dict(inputs)
    for plan in plans:
        name = plan.stage.name
        entries = shared_entries | plan.cfg.get_changed_values() | get_solver_fields(plan.solver)
        entries["the net's checksum"] = zlib.crc32(plan.solver.net.message.SerializeToString())
        records[name] = {key: value for key, value in entries.items() if key not in _LOCATION_KEYS}
        # A stage's length affects only later stages, so the last stage can be extended.
        shared_entries[f"the length of {name}"] = plan.iterations

        differences = describe_differences(stored_records.get(name, {}), records[name])
        if differences and plan.find_snapshots(directory):
            details = f": {'; '.join(differences)}" if name in stored_records else ""
            raise CaffeError(
                f"{directory} holds {name} of another run{details}. Repeat that run's command to "
                "continue it, or pass another --output"
            )
    write_file(path, json.dumps(records, indent=1) + "\n")


def _build_stage_graph(plan: StagePlan) -> Graph:
    stage = plan.stage
    graph = build_training_graph(plan.solver, plan.cfg)
    if analyze_graph(graph).needs_proposals == stage.trains_rpn:
        message = f"{stage.name} needs a net that trains only {stage.component}"
        raise plan.solver.make_error("train_net", message)
    return graph


def _check_rpn_is_frozen(last_graph: Graph, rpn_test_net: NetDefinition) -> None:
    last_graph.infer_shapes()  # This declares the nodes' params.
    rpn_layer_names = {layer.name for layer in rpn_test_net.message.layer}
    batch_norms = {norm.node: norm.layer for norm in analyze_graph(last_graph).batch_norms}
    for node in last_graph.nodes:
        if node in batch_norms:
            is_trained = not batch_norms[node].use_global_stats
            remedy = "Add batch_norm_param { use_global_stats: true }"
        else:
            is_trained = any(map(node.layer.is_learnable, range(len(node.params))))
            remedy = "Add param { lr_mult: 0 } for each of its blobs"
        if is_trained and node.layer.name in rpn_layer_names:
            raise node.create_error(
                f"the RPN was trained on this layer, and the last stage would change it. {remedy}",
                "param",
            )


def _check_snapshot_prefixes(plans: Sequence[StagePlan]) -> None:
    for earlier, later in itertools.combinations(plans, 2):
        if earlier.snapshot_stem == later.snapshot_stem:
            raise later.solver.make_error(
                "snapshot_prefix",
                f"{earlier.solver.location.path} has the same snapshot_prefix, so the two stages "
                "would overwrite each other's snapshots. Change one of them",
            )
