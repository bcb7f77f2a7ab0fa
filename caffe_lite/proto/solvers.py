"""Solver definitions, and the search for the nets and other files that they name."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from caffe_lite.errors import CaffeError
from caffe_lite.fileio.package_data import find_model_file, get_bundled_model_path
from caffe_lite.fileio.paths import PathLike
from caffe_lite.proto.locations import SourceLocation, raise_collected_errors
from caffe_lite.proto.nets import NetDefinition
from caffe_lite.proto.schema import SolverParameter
from caffe_lite.proto.text import parse_prototxt

_TRAIN_NET_FIELDS = ("train_net", "net", "train_net_param", "net_param")


@dataclass
class SolverDefinition:
    """A SolverParameter, the source locations of its fields, and its training net."""

    message: Any
    location: SourceLocation
    net: NetDefinition

    @classmethod
    def read(cls, path: PathLike) -> "SolverDefinition":
        """Read a solver's prototxt and the training net that it names or contains."""
        message, location = parse_prototxt(find_model_file(path), SolverParameter)
        raise_collected_errors(location.unknown_fields)
        net_fields = [field for field in _TRAIN_NET_FIELDS if message.HasField(field)]
        net_location = location.find_field(net_fields[-1]) if net_fields else location
        if len(net_fields) != 1:
            raise CaffeError(
                f"{net_location}: a solver must name its net exactly once, as in "
                'train_net: "train.prototxt"'
            )
        net_value = getattr(message, net_fields[0])
        if net_fields[0].endswith("_param"):
            return cls(message, location, NetDefinition(net_value, net_location))
        net_path = _find_net_file(net_value, net_location, is_generated=bool(message.cfg))
        return cls(message, location, NetDefinition.read(net_path))

    def read_test_nets(self) -> list[tuple[NetDefinition, Any]]:
        """Return each test net with its NetState, or with None if there is no test_state.

        The order is Caffe's: test_net_param, test_net, and then `net` for each remaining test_iter.
        """
        message = self.message
        nets = [
            NetDefinition(net, self.location.find_field("test_net_param", index))
            for index, net in enumerate(message.test_net_param)
        ]
        for index, path in enumerate(message.test_net):
            location = self.location.find_field("test_net", index)
            nets.append(NetDefinition.read(_find_net_file(path, location, is_generated=False)))
        if message.HasField("net") or message.HasField("net_param"):
            nets += [self.net] * (len(message.test_iter) - len(nets))
        states = list(message.test_state) or [None] * len(nets)
        for field, count in (("test_iter", len(message.test_iter)), ("test_state", len(states))):
            if count != len(nets):
                raise self.make_error(
                    field, f"give {field} once for each of the {len(nets)} test nets, not {count}"
                )
        return list(zip(nets, states))

    @property
    def weights(self) -> str | None:
        """The source of the initial weights, from the `weights` field."""
        sources = self.message.weights
        if len(sources) > 1:
            raise self.make_error("weights", f"weights must name one file, not {len(sources)}")
        return self.resolve_path(sources[0]) if sources else None

    @property
    def snapshot_prefix(self) -> str:
        """The snapshots' path prefix. The solver's name completes an empty one or a directory."""
        prefix: str = self.message.snapshot_prefix.replace("\\", "/")
        if prefix and not os.path.isdir(prefix):
            return prefix
        return os.path.join(prefix, Path(self.location.path).stem)

    def resolve_path(self, path: str) -> str:
        """Return `path` relative to the solver's directory if it exists there, else unchanged."""
        candidate = Path(self.location.path).parent / path.replace("\\", "/")
        return str(candidate) if os.path.exists(candidate) else path

    def make_error(self, field: str, description: str) -> CaffeError:
        """Return an error that cites the line of `field`."""
        return CaffeError(f"{self.location.find_field(field)}: {description}")


def _find_net_file(parsed_path: str, location: SourceLocation, *, is_generated: bool) -> Path:
    """Search for the net that the solver field at `location` names."""
    solver_directory = Path(os.path.abspath(location.path)).parent
    # The text as typed is tried too, since the parser takes "models\x64" for an escape sequence.
    paths = [
        Path(os.path.expanduser(text.replace("\\", "/"))) for text in (parsed_path, location.text)
    ]
    for path in paths:
        for candidate in _list_candidates(path, solver_directory, is_generated):
            if os.path.isfile(candidate):
                return path if Path(os.path.abspath(path)) == candidate else candidate
    sibling = solver_directory / paths[-1].name
    hint = f' Did you mean "{sibling}"?' if os.path.isfile(sibling) else ""
    raise CaffeError(
        f'{location}: {location.name} "{location.text}" was not found relative to the working '
        f"directory, the solver's directory or any of its parents.{hint}"
    )


def _list_candidates(path: Path, solver_directory: Path, is_generated: bool) -> list[Path]:
    """List the files that `path` may refer to, in order of priority."""
    in_solver_directory = solver_directory / path
    in_parents = [parent / path for parent in solver_directory.parents]
    # A path that spells out the solver's directory refers to that directory, even if the working
    # directory is another checkout with the same layout.
    siblings = [
        candidate
        for candidate in (*in_parents, get_bundled_model_path(path))
        if candidate.parent == solver_directory
    ]
    candidates = [*siblings, path, in_solver_directory, *in_parents]
    # A generated model's directory is self-contained and may have been moved, so it comes first.
    return [in_solver_directory, *candidates] if is_generated else candidates
