"""Compare `caffe-lite finetune`, with its defaults, with torchvision's Faster R-CNN in equal time.

Each framework trains on a dataset's training split, and is scored on its test split by VOC 2007's
mAP. The runs are sequential, and need an idle machine. Exits with 1 if a target is missed.
"""

import argparse
import json
import re
import shlex
import time
from pathlib import Path

from benchmarks.processes import run_caffe_lite
from benchmarks.results import NOT_JUDGED, Row, get_status, print_progress, report_results

TARGETS: dict[tuple[str, float], float] = {
    ("bccd", 5): 0.87,
    ("bccd", 10): 0.89,
    ("cards", 5): 0.62,
    ("cards", 10): 0.80,
}
"""The required mAP, by the name of the dataset's directory and the minutes of training."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's options."""
    parser.add_argument("data", nargs="+", type=Path, help="dataset directories")
    parser.add_argument("--minutes", nargs="*", type=float, default=[5, 10])
    parser.add_argument(
        "--torchvision-minutes", nargs="*", type=float, default=[10], help="requires torch"
    )
    parser.add_argument("--output", type=Path, default="output/accuracy")
    parser.add_argument(
        "--finetune-options",
        type=shlex.split,
        default=[],
        metavar="TEXT",
        help="passed to finetune",
    )


def run_command(args: argparse.Namespace) -> int:
    """Run the benchmark, and return the exit status."""
    args.output.mkdir(parents=True, exist_ok=True)
    rows = []
    for data in args.data:
        for minutes in args.minutes:
            row = _run_finetune(data, minutes, args.output, args.finetune_options)
            rows.append(print_progress(row))
        for minutes in args.torchvision_minutes:
            rows.append(print_progress(_run_torchvision(data, minutes)))
    return report_results(rows, args.output)


def _run_finetune(data: Path, minutes: float, output_directory: Path, options: list[str]) -> Row:
    run_directory = output_directory / f"{data.name}_{minutes:g}"
    start_time = time.monotonic()
    log = run_caffe_lite(
        "finetune", data, "--output", run_directory, "--minutes", minutes, "--cpu", *options
    )
    seconds = time.monotonic() - start_time
    (run_directory / "log.txt").write_text(log)
    # The log has the first of these lines unless the dataset's own metric is VOC 2007's.
    mean_ap = float(re.findall(r"(?:11 points, the mean is|Mean AP =) (\S+)", log)[0])
    last_metrics = json.loads((run_directory / "metrics.jsonl").read_text().splitlines()[-1])
    target = TARGETS.get((data.name, minutes))
    return Row(
        f"{data.name}, caffe_lite, {minutes:g} min",
        get_status(mean_ap >= target) if target else NOT_JUDGED,
        f"{mean_ap:.3f}",
        f"{target:.2f}" if target else "",
        f"{last_metrics['iteration']} iterations; {seconds:.0f} s for the entire command",
    )


def _run_torchvision(data: Path, minutes: float) -> Row:
    from benchmarks.accuracy.finetune_torchvision import train_and_evaluate  # It imports torch.

    mean_ap, iteration_count = train_and_evaluate(data, 60 * minutes)
    note = f"{iteration_count} iterations; loading and testing are not timed"
    return Row(
        f"{data.name}, torchvision, {minutes:g} min", NOT_JUDGED, f"{mean_ap:.3f}", note=note
    )
