"""The --gpu, --cpu and --precision options, and the choice of a device from them."""

import argparse
import logging
import os
from collections.abc import Sequence
from typing import Any

from caffe_lite.backends import get_cpu_ops, get_gpu_ops
from caffe_lite.backends.device import PRECISIONS
from caffe_lite.backends.ops import Ops
from caffe_lite.cli.options import parse_name_list, parse_nonnegative_int
from caffe_lite.config import Config
from caffe_lite.errors import CaffeError, PrecisionError
from caffe_lite.ranks import world

log = logging.getLogger("caffe_lite")

DEFAULT_PRECISION = "tf32"


class _StoreGpuIds(argparse.Action):
    """An action that stores the IDs in `gpus`, and the first of them in `gpu`."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        namespace.gpus = values
        namespace.gpu = values[0]


def _parse_gpu_ids(text: str) -> list[int]:
    return [parse_nonnegative_int(gpu_id) for gpu_id in parse_name_list(text)]


def add_device_options(
    parser: argparse.ArgumentParser, default_precision: str | None = DEFAULT_PRECISION
) -> None:
    """Add --gpu, --cpu and --precision. A `default_precision` of None stands for all of them."""
    parser.set_defaults(gpus=[])
    group = parser.add_mutually_exclusive_group()
    group.add_argument(
        "--gpu",
        type=_parse_gpu_ids,
        action=_StoreGpuIds,
        metavar="ID",
        help="the GPU to use (default: GPU_ID, if it exists); training and testing accept several, "
        "such as 0,1",
    )
    group.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument(
        "--precision",
        choices=PRECISIONS,
        default=default_precision,
        help="the precision of a GPU's convolutions and matrix products "
        f"(default: {default_precision or 'all'}); the CPU uses fp32",
    )


def choose_device(args: argparse.Namespace, cfg: Config) -> Ops:
    """Open and log this rank's device. Without --gpu, an unusable GPU falls back to the CPU.

    Raises:
        CaffeError: The requested GPU or precision is unavailable, or only some ranks have a GPU.
    """
    gpu = None
    gpu_error = None
    if not args.cpu:
        gpu_id = _get_rank_gpu_id(args.gpus or [cfg.GPU_ID])
        try:
            gpu = get_gpu_ops(gpu_id, args.precision)
        except PrecisionError:
            raise
        except CaffeError as error:
            if args.gpus:
                raise CaffeError(f"--gpu {gpu_id}: {error}. Or use --cpu") from None
            gpu_error = str(error)
    _check_ranks_agree(gpu_error)

    rank_note = f" on the first of {world.size} ranks" if world.size > 1 else ""
    if gpu:
        log.info("Using %s%s", gpu.name, rank_note)
        return gpu
    precision_note = " in fp32, its only precision" if args.precision == "bf16" else ""
    fallback_note = f"; {gpu_error}" if gpu_error else ""
    log.info("Using the %s%s%s%s", get_cpu_ops().name, rank_note, precision_note, fallback_note)
    return get_cpu_ops()


def _check_ranks_agree(gpu_error: str | None) -> None:
    """Raise an error on every rank if some, but not all, have failed to open a GPU."""
    errors = {rank: error for rank, error in enumerate(world.gather(gpu_error)) if error}
    if 0 < len(errors) < world.size:
        rank = min(errors)
        raise CaffeError(f"rank {rank} has no GPU; {errors[rank]}. Start fewer ranks, or use --cpu")


def _get_rank_gpu_id(gpu_ids: Sequence[int]) -> int:
    """Assign `gpu_ids` in order to the ranks that see the same GPUs, or count up from one ID."""
    local_ranks = world.find_local_ranks(os.environ.get("CUDA_VISIBLE_DEVICES"))
    local_index = local_ranks.index(world.rank)
    if len(gpu_ids) == 1:
        return gpu_ids[0] + local_index
    if len(gpu_ids) != len(local_ranks):
        raise CaffeError(
            f"--gpu names {len(gpu_ids)} GPUs, but this host has {len(local_ranks)} ranks; "
            "name one GPU per rank, or only the first"
        )
    return gpu_ids[local_index]
