"""Time Faster R-CNN on GPU 0 against tuned torchvision, on images with PASCAL VOC's mix of sizes.

The benchmark generates its images and trains its weights, which both frameworks get. There is one
process per framework, net and precision. They start up together, and then use the GPU one at a
time. Without torch, the comparisons are skipped. Exits with 1 on a failure or a missed target.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks.gpu.jobs import COMMON_SIZES, Job
from benchmarks.gpu.targets import TARGET_SPEEDUPS, Comparison, WorkerOutcome
from benchmarks.paths import REPOSITORY_ROOT
from benchmarks.processes import ProcessSupervisor, make_module_command, wait_for_start_signal
from benchmarks.results import FAILED, PASSED, Row, report_results

_DEFAULT_SECONDS = 470
_DEFAULT_DRY_RUN_SECONDS = 3600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options, which `gpu-check` shares."""
    parser.add_argument(
        "--output", type=_resolve_path, default="output/gpu", metavar="DIR", help="for the logs"
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="run on the CPU at small sizes, and judge no target"
    )
    parser.add_argument(
        "--seconds",
        type=float,
        help=f"the time limit (default: {_DEFAULT_SECONDS}; dry run: {_DEFAULT_DRY_RUN_SECONDS})",
    )
    parser.add_argument(
        "--models", type=_resolve_path, default=REPOSITORY_ROOT / "models/pascal_voc", metavar="DIR"
    )
    parser.add_argument(
        "--nets", nargs="+", default=["VGG16", "ZF"], help="directories in --models"
    )
    parser.add_argument(
        "--weights", nargs="+", type=_resolve_path, help="a trained detector for each of --nets"
    )
    precisions = list(TARGET_SPEEDUPS)
    parser.add_argument("--precisions", nargs="+", choices=precisions, default=precisions)
    parser.add_argument(
        "--tuned-sizes",
        type=int,
        default=len(COMMON_SIZES),
        metavar="N",
        help="the number of sizes for cudnn.benchmark, which takes seconds for each (default: "
        "the %(default)s most common)",
    )
    # gpu-check passes this, so that nothing is timed while its other steps use the GPU.
    parser.add_argument("--wait", action="store_true", help=argparse.SUPPRESS)


def normalize_arguments(args: argparse.Namespace) -> None:
    """Fill in the time limit, remove duplicates, and exit if --weights does not match --nets."""
    args.seconds = args.seconds or (_DEFAULT_DRY_RUN_SECONDS if args.dry_run else _DEFAULT_SECONDS)
    args.nets = list(dict.fromkeys(args.nets))
    args.precisions = list(dict.fromkeys(args.precisions))
    weights = args.weights or []
    if weights and (len(weights) != len(args.nets) or not all(map(Path.is_file, weights))):
        sys.exit(f"--weights requires one existing file for each of {', '.join(args.nets)}")


def run_command(args: argparse.Namespace) -> int:
    """Run the benchmark, and return the exit status."""
    normalize_arguments(args)
    with tempfile.TemporaryDirectory() as scratch, ProcessSupervisor(args.output) as supervisor:
        return report_results(_run_benchmark(args, supervisor, Path(scratch)), args.output)


def _resolve_path(text: str) -> Path:
    return Path(text).resolve()


class _Worker:
    """A running process of the module `role`_worker."""

    def __init__(self, supervisor: ProcessSupervisor, role: str, name: str, job: Job) -> None:
        results_path = supervisor.get_path(f"{role} {name}", ".jsonl")
        results_path.write_text("")
        self.job = replace(job, results_path=str(results_path))
        command = make_module_command(f"benchmarks.gpu.{role}_worker", json.dumps(asdict(self.job)))
        self.process = supervisor.start_child(f"{role} {name}", command)
        self.error: str | None = None

    def wait_until_ready(self, deadline: float) -> None:
        while self.process.is_running and "ready" not in self.job.read_results():
            if time.monotonic() > deadline:
                self.wait_for_exit(deadline)
            time.sleep(0.1)

    def wait_for_exit(self, deadline: float) -> None:
        self.error = self.error or self.process.wait_until(deadline)

    def read_outcome(self) -> WorkerOutcome:
        return WorkerOutcome(self.job.read_results(), self.process.log_path.name, self.error)


def _run_benchmark(
    args: argparse.Namespace, supervisor: ProcessSupervisor, scratch: Path
) -> list[Row]:
    start_time = time.monotonic()
    ready_deadline = start_time + args.seconds / 2
    rows = []
    jobs: dict[str, Job] = {}
    for net, worker in _prepare_nets(args, supervisor, scratch, ready_deadline).items():
        if worker.error:
            rows.append(Row(f"{net} weights", FAILED, note=worker.error))
            continue
        note = worker.job.read_results().get("trained", "from --weights")
        rows.append(Row(f"{net} weights", PASSED, note=note))
        for precision in args.precisions:
            jobs[f"{net} {precision}"] = replace(worker.job, precision=precision)

    native = {name: _Worker(supervisor, "native", name, job) for name, job in jobs.items()}
    peers = {}
    if importlib.util.find_spec("torchvision"):
        peers = {name: _Worker(supervisor, "torchvision", name, job) for name, job in jobs.items()}
    # Memory is measured for the entire GPU, so the torchvision processes must have exited first.
    workers = [*peers.values(), *native.values()]
    for worker in workers:
        worker.wait_until_ready(ready_deadline)
    if args.wait:
        wait_for_start_signal()
    _run_sequentially(workers, start_time + args.seconds)

    for name, job in jobs.items():
        peer_outcome = peers[name].read_outcome() if peers else None
        outcome = native[name].read_outcome()
        rows += Comparison(name, job.precision, outcome, peer_outcome, args.dry_run).make_rows()
    platform = _describe_platform(workers)
    return [Row("measured on", "", note=platform), *rows] if platform else rows


def _prepare_nets(
    args: argparse.Namespace, supervisor: ProcessSupervisor, scratch: Path, deadline: float
) -> dict[str, _Worker]:
    """Generate the images and the weights of all nets in parallel."""
    workers = {}
    for index, net in enumerate(args.nets):
        job = Job(
            is_dry_run=args.dry_run,
            tuned_size_count=args.tuned_sizes,
            data_directory=str(scratch / net),
            model_directory=str(args.models / net / "faster_rcnn_end2end"),
            weights_path=str(
                args.weights[index] if args.weights else scratch / f"{net}.caffemodel"
            ),
            precision="tf32",
            ready_deadline=deadline,
        )
        workers[net] = _Worker(supervisor, "prepare", net, job)
    for worker in workers.values():
        worker.wait_for_exit(deadline)
    return workers


def _run_sequentially(workers: list[_Worker], deadline: float) -> None:
    """Give the GPU to each worker, for at most twice its share of the remaining time."""
    for index, worker in enumerate(workers):
        start_time = time.monotonic()
        timeout = (deadline - start_time) * min(2 / (len(workers) - index), 1)
        worker.process.send_start_signal()
        worker.wait_for_exit(start_time + timeout)
        seconds = time.monotonic() - start_time
        print(f"{worker.process.log_path.stem}: {worker.error or 'done'}, {seconds:.0f} s")


def _describe_platform(workers: list[_Worker]) -> str:
    """Return the first device name and the first torch versions that the workers have recorded."""
    results = {}
    for worker in reversed(workers):
        results.update(worker.job.read_results())
    return "; ".join(results[key] for key in ("device", "versions") if key in results)
