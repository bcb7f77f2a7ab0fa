"""A buffer that keeps losses on the device, so that an iteration need not wait for it."""

import math
from typing import NamedTuple

from caffe_lite.backends.device import Array
from caffe_lite.ranks import world
from caffe_lite.runtime.net import Net
from caffe_lite.runtime.tensor import Tensor

MAX_UNCHECKED_PASSES = 100
"""The number of passes that a GPU may run before the host reads their losses."""


class PassLosses(NamedTuple):
    """The weighted losses of one pass, in the order of `Net.loss_names`."""

    pass_index: int
    losses: list[float]


class LossBuffer:
    """The losses of the passes that the host has not checked yet.

    `tensor` has a row for each such pass, followed by rows of zeros. The losses start in column 1.
    Column 0 holds two flags, which are 0 or NaN: in row 0, that an update has overflowed, and in
    row 1, that some rank has a non-finite loss. Any non-finite element blocks all weight updates.
    """

    def __init__(self, net: Net) -> None:
        self._net = net
        self._pass_indices: list[int] = []
        self.tensor = Tensor(net.context, (MAX_UNCHECKED_PASSES, 1 + len(net.loss_names)))

    def has_capacity_for(self, pass_count: int) -> bool:
        """Return whether that many more passes fit."""
        return len(self._pass_indices) + pass_count <= self.tensor.shape[0]

    def reserve_capacity(self, pass_count: int) -> None:
        """Resize the buffer, which must be empty, to hold at least that many passes."""
        self.tensor.resize((max(pass_count, MAX_UNCHECKED_PASSES), self.tensor.shape[1]))

    def record_losses(self, offset: int) -> None:
        """Store the net's current losses as those of pass number `offset` of this iteration."""
        row = self.tensor.modify()[len(self._pass_indices) + offset, 1:]
        self._net.context.ops.copy(self._net.losses.read(), row)

    def commit_iteration(self, pass_indices: range) -> None:
        """Keep the recorded losses. Those of an iteration that fails are overwritten instead."""
        self._pass_indices += pass_indices

    def compute_local_flag(self, out: Array) -> None:
        """Set the (1,) array `out` to NaN if an element is not finite, and otherwise to 0."""
        self._net.context.ops.reduce_sum(self.tensor.read(), 0, out)

    def set_global_flag(self, flag: Array) -> None:
        """Store the sum of all ranks' local flags."""
        self._net.context.ops.copy(flag, self.tensor.modify()[1, :1])

    def flush_losses(self) -> tuple[list[PassLosses], bool]:
        """Copy the losses to the host, gather them from all ranks and clear the buffer.

        Returns:
            pass_losses: The losses of all ranks' passes, sorted by pass index.
            weights_overflowed: True if an update has produced a non-finite weight.
        """
        if not self._pass_indices:
            return [], False
        rows = self.tensor.read_host()[: len(self._pass_indices)].tolist()
        local_rows = list(zip(self._pass_indices, rows))
        self._pass_indices = []
        self.tensor.clear()
        all_rows = sorted(entry for rank_rows in world.gather(local_rows) for entry in rank_rows)
        _, first_row = all_rows[0]
        pass_losses = [PassLosses(pass_index, row[1:]) for pass_index, row in all_rows]
        return pass_losses, math.isnan(first_row[0])
