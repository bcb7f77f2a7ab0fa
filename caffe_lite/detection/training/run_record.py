"""The record of a training run that its solver states hold, and the checksums in that record."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from caffe_lite.config import format_setting, get_default_values
from caffe_lite.datasets.dataset import Example
from caffe_lite.detection.recipe import configure
from caffe_lite.proto.schema import TRAIN
from caffe_lite.proto.solvers import SolverDefinition
from caffe_lite.proto.weights import Weights
from caffe_lite.ranks import world
from caffe_lite.runtime.net import Net
from caffe_lite.solver.solver import Solver

_MAX_SECONDS = 1e10


@dataclass
class RunRecord:
    """A run's settings, data and progress. The field names are JSON keys; see docs/formats.md."""

    settings: dict[str, Any]
    overrides: dict[str, Any]
    """The part of `settings` that did not come from the solver's files."""
    solver: dict[str, str]
    """The fields of the solver file."""
    data_checksum: int
    weights_checksum: int = 0
    seconds: float = 0
    metrics: list[dict[str, Any]] = field(default_factory=list)
    ranks: int = 1

    def __post_init__(self) -> None:
        """Validate the values, which may come from a file."""
        if not all(isinstance(row.get("iteration"), int) for row in self.metrics):
            raise ValueError("each row of metrics must have an integer iteration")
        if not self.solver.get("iter_size", "1").isdecimal():
            raise ValueError("iter_size must be a nonnegative integer")
        if not 0 <= self.seconds < _MAX_SECONDS:
            raise ValueError(f"seconds must be in [0, {_MAX_SECONDS:g})")

    def get_hyperparameters(self) -> dict[str, Any]:
        """Return the values that determine the weights.

        The rank count and iter_size matter only as their product.
        """
        solver_fields = dict(self.solver)
        pass_count = int(solver_fields.pop("iter_size", 1)) * self.ranks
        return self.settings | solver_fields | {"iter_size x ranks": pass_count}


def create_run_record(solver: Solver, examples: Iterable[Example]) -> RunRecord:
    """Return the record of a run that starts to train `solver` on `examples`."""
    settings = solver.net.cfg.get_assigned_values()
    file_settings = configure(solver.definition, TRAIN, use_checkout=False).get_assigned_values()
    overrides = {key: value for key, value in settings.items() if file_settings.get(key) != value}
    return RunRecord(
        settings=settings,
        overrides=overrides,
        solver=get_solver_fields(solver.definition),
        data_checksum=compute_data_checksum(examples),
        ranks=world.size,
    )


def get_solver_fields(definition: SolverDefinition) -> dict[str, str]:
    """Return the fields that a solver sets, as text, except inline nets."""
    return {
        descriptor.name: str(value)
        for descriptor, value in definition.message.ListFields()
        if not descriptor.name.endswith("net_param")
    }


def describe_differences(earlier: dict[str, Any], current: dict[str, Any]) -> list[str]:
    """Return a phrase for each value that differs. A missing setting counts as its default."""
    earlier = get_default_values() | earlier
    current = get_default_values() | current
    differences = []
    for key in earlier | current:
        # USE_CHECKOUT is skipped because the settings that it affects are listed.
        if earlier.get(key) != current.get(key) and key != "USE_CHECKOUT":
            earlier_text = format_setting(earlier.get(key, "not set"))
            current_text = format_setting(current.get(key, "not set"))
            differences.append(f"{key} was {earlier_text} and is {current_text}")
    return differences


def compute_data_checksum(examples: Iterable[Example]) -> int:
    """Return the CRC-32 of the file names, labels, boxes and proposals, without any pixels."""
    checksum = 0
    for example in examples:
        if example.objects is not None:
            summary = example.image_path.name, example.objects.names, example.objects.boxes.tolist()
            checksum = zlib.crc32(ascii(summary).encode(), checksum)
        if example.proposals is not None:
            checksum = zlib.crc32(example.proposals.tobytes(), checksum)
    return checksum


def compute_array_checksum(arrays: Iterable[np.ndarray]) -> int:
    """Return the CRC-32 of the arrays' bytes in C order."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def compute_weights_checksum(weights: Weights) -> int:
    """Return the CRC-32 of all blobs of stored weights."""
    return compute_array_checksum(blob for layer in weights.layers for blob in layer.blobs)


def compute_net_checksum(net: Net) -> int:
    """Return the CRC-32 of a net's parameters, in which a shared parameter occurs once."""
    return compute_array_checksum(parameter.blob.values.read_host() for parameter in net.parameters)
