"""A fake cupy.cuda.nccl.

A sum runs as late as its stream allows, and fails if its array has changed since it was requested.
"""

# ruff: noqa: N802, N803  # The names are NCCL's.

from types import SimpleNamespace

import numpy as np

from support import fake_driver as driver


class NcclError(RuntimeError):
    pass


def load(add_other_ranks):
    """Return the module. `add_other_ranks(array)` adds the other ranks' arrays to this one's."""

    class NcclCommunicator:
        def __init__(self, ndev, commId, rank):
            assert commId == b"name"
            assert 0 <= rank < ndev

        def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
            assert (recvbuf, datatype, op) == (sendbuf, nccl.NCCL_FLOAT32, nccl.NCCL_SUM)
            stream = driver.streams[stream]
            (event,) = stream.awaited_events
            assert event.stream is driver.state.stream
            assert event.calls == driver.state.calls.total()
            array = driver.view_checked_memory(sendbuf, (count,), np.float32, (1,))
            sent_bytes = array.tobytes()

            def run_sum():
                assert array.tobytes() == sent_bytes, "written to while it was being summed"
                add_other_ranks(array)

            stream.pending.append(run_sum)

    nccl = SimpleNamespace(
        NcclCommunicator=NcclCommunicator,
        NcclError=NcclError,
        NCCL_FLOAT32=7,
        NCCL_SUM=0,
        get_unique_id=lambda: b"name",
        groupStart=lambda: None,
        groupEnd=lambda: None,
    )
    return nccl
