"""The GPU benchmark's targets, and the table rows that compare the workers' results with them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks.gpu.jobs import COMMON_SIZES, TORCHVISION_VARIANTS
from benchmarks.results import FAILED, SKIPPED, Row, get_status

TARGET_SPEEDUPS = {"bf16": 2.0, "tf32": 1.0, "fp32": 1.0}
BF16_AIMS_MS = {"detect": 1.5, "train": 4.0}
"""These are shown, but not judged."""
MAX_MEMORY_GB = 3.0
MAX_MEMORY_GROWTH = 0.05
MAX_NEW_SIZE_MS = 50.0


@dataclass(frozen=True)
class WorkerOutcome:
    """What a worker has left behind."""

    results: dict[str, Any]
    log_name: str
    error: str | None = None


@dataclass(frozen=True)
class Comparison:
    """The outcomes for one net and precision. `torchvision` is None if it is not installed."""

    name: str
    precision: str
    native: WorkerOutcome
    torchvision: WorkerOutcome | None
    is_dry_run: bool = False

    def make_rows(self) -> Iterator[Row]:
        """Yield a row for each measurement that has finished, and one for a failure."""
        for task in TORCHVISION_VARIANTS:
            if task in self.native.results:
                yield self.make_speed_row(task)
        if "memory" in self.native.results:
            yield self._make_memory_row()
        if self.native.error:
            yield Row(self.name, FAILED, note=self.native.error)
        else:
            yield self._make_new_size_row()

    def make_speed_row(self, task: str) -> Row:
        """Compare the time of "detect" or "train" with that of torchvision's fastest variant."""
        check = f"{self.name} {task}"
        native = self.native.results[task]
        result = f"{native['ms']:.2f} ms"
        target = f"{TARGET_SPEEDUPS[self.precision]:g}x"
        if self.precision == "bf16":
            target += f", aim {BF16_AIMS_MS[task]:g} ms"
        if self.torchvision is None:
            return Row(check, SKIPPED, result, target, f"no torchvision{_format_counts(native)}")

        results = self.torchvision.results
        variants = {name: results.get(f"{task} {name}") for name in TORCHVISION_VARIANTS[task]}
        finished = {name: values for name, values in variants.items() if values}
        if not finished:
            error = self.torchvision.error or f"see {self.torchvision.log_name}"
            return Row(check, FAILED, result, target, error)
        fastest = min(finished, key=lambda name: finished[name]["ms"])
        peer = finished[fastest]
        speedup = peer["ms"] / native["ms"]
        note = f"torchvision {fastest} {peer['ms']:.2f} ms{_format_counts(native, peer)}"
        note += "".join(f"; {name} did not finish" for name in variants if name not in finished)
        status = get_status(speedup >= TARGET_SPEEDUPS[self.precision], is_dry_run=self.is_dry_run)
        return Row(check, status, f"{result}, {speedup:.2f}x", target, note)

    def _make_memory_row(self) -> Row:
        memory = self.native.results["memory"]
        initial_gb = memory["common"] / 1e9
        final_gb = memory["all"] / 1e9
        is_small = max(initial_gb, final_gb) < MAX_MEMORY_GB
        is_stable = final_gb <= initial_gb * (1 + MAX_MEMORY_GROWTH)
        return Row(
            f"{self.name} memory",
            get_status(is_small and is_stable, is_dry_run=self.is_dry_run),
            f"{initial_gb:.2f}, {final_gb:.2f} GB",
            f"< {MAX_MEMORY_GB:g} GB, +{MAX_MEMORY_GROWTH:.0%}",
            f"in training, after {len(COMMON_SIZES)} and {memory['size_count']} sizes",
        )

    def _make_new_size_row(self) -> Row:
        detect = self.native.results["detect new sizes"]
        train = self.native.results["train new sizes"]
        times = {key: f"{detect[key]:.0f}, {train[key]:.0f} ms" for key in detect}
        is_fast = max(detect["first"], train["first"]) < MAX_NEW_SIZE_MS
        return Row(
            f"{self.name} new size",
            get_status(is_fast, is_dry_run=self.is_dry_run),
            times["first"],
            f"< {MAX_NEW_SIZE_MS:g} ms",
            f"detect, train; second run {times['second']}; worst {times['worst']}",
        )


def _format_counts(*results: dict[str, float]) -> str:
    """Format each framework's mean counts per image, which show whether they did equal work."""
    return "".join(
        f"; {'/'.join(f'{result[key]:.0f}' for result in results)} {label}"
        for key, label in (("rois", "RoIs"), ("boxes", "boxes"))
        if key in results[0]
    )
