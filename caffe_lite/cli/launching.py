"""The commands that several ranks can share, and the launch of those ranks for `--gpu 0,1`."""

import argparse
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from caffe_lite import ranks
from caffe_lite.errors import CaffeError

_PARALLEL_COMMANDS = ("train", "finetune", "alt-opt", "test", "rpn-generate")
_INDEPENDENT_COMMANDS = ("run", "doctor")
"""Under mpiexec, each rank runs these separately."""


def launch_ranks(
    command: str, args: argparse.Namespace, argv: Sequence[str]
) -> AbstractContextManager[None]:
    """Return the context in which to run `command`, or raise if it cannot use several ranks.

    If `args` names several GPUs and no launcher has started this process, the process is replaced
    by mpiexec, which runs the command line `argv` once for each GPU.
    """
    gpu_count = len(getattr(args, "gpus", None) or ())
    is_launched = ranks.get_launched_rank_count() > 1
    if command in _PARALLEL_COMMANDS:
        if gpu_count > 1 and not is_launched:
            _exec_mpiexec(gpu_count, argv)
        return ranks.joined()
    if gpu_count > 1 or (is_launched and command not in _INDEPENDENT_COMMANDS):
        raise CaffeError(
            f"`{command}` takes one process and one GPU. The commands that can use several are "
            f"{', '.join(_PARALLEL_COMMANDS)}"
        )
    return nullcontext()


def find_mpiexec() -> str | None:
    """Return the path of mpiexec, preferring the mpich wheel's even in an inactive environment."""
    return shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or shutil.which("mpiexec")


def _exec_mpiexec(rank_count: int, argv: Sequence[str]) -> None:
    mpiexec = find_mpiexec()
    if not (mpiexec and importlib.util.find_spec("mpi4py")):
        raise CaffeError(f"several GPUs need mpi4py and mpiexec: {ranks.INSTALL_HINT}")
    os.execv(mpiexec, [mpiexec, "-n", str(rank_count), sys.executable, "-m", "caffe_lite", *argv])
