"""All-reduce over the ranks' GPUs. It has run only against an emulation of NCCL."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from caffe_lite.backends.cuda import libraries
from caffe_lite.backends.device import Array
from caffe_lite.errors import CaffeError
from caffe_lite.ranks import world


class NcclAllReduce:
    """An `AllReduce` on a separate stream. Events order it, so that the host never waits."""

    def __init__(self, device: Any) -> None:
        self._cuda = device.xp.cuda
        self._nccl = libraries.load_nccl()
        with device.activate(), self._translate_errors():
            unique_id = world.run_on_main_rank(self._nccl.get_unique_id)
            self._communicator = self._nccl.NcclCommunicator(world.size, unique_id, world.rank)
            self._stream = self._cuda.Stream(non_blocking=True)

    def start_sum(self, arrays: list[Array]) -> None:
        nccl = self._nccl
        self._stream.wait_event(self._cuda.get_current_stream().record())
        with self._translate_errors():
            nccl.groupStart()
            for array in arrays:
                address = array.data.ptr
                self._communicator.allReduce(
                    address, address, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, self._stream.ptr
                )
            nccl.groupEnd()

    def wait_for_sums(self) -> None:
        self._cuda.get_current_stream().wait_event(self._stream.record())

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except self._nccl.NcclError as error:
            raise CaffeError(
                f"NCCL failed ({libraries.summarize_error(error)}). Each rank needs a GPU of its "
                "own; set NCCL_DEBUG=WARN for details"
            ) from None
