"""The size of the GPU benchmark, and the messages between it and its worker processes."""

import json
import random
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ImageSize = tuple[int, int]
"""A height and a width."""

COMMON_SIZES = {(375, 500): 0.45, (333, 500): 0.15, (500, 375): 0.10, (500, 333): 0.05}
"""The most common sizes in PASCAL VOC, with their approximate frequencies."""
WARM_UP_RUNS = 3
"""An input size runs eagerly the first time, is captured the second time, and is then replayed."""
TORCHVISION_VARIANTS = {"detect": ("fused", "eager", "compiled"), "train": ("eager", "compiled")}


@dataclass(frozen=True)
class Plan:
    """The amount of work in one run."""

    stream_length: int = 120
    """The number of timed images."""
    rare_size_count: int = 12
    """The number of sizes in the stream besides COMMON_SIZES."""
    new_size_count: int = 32
    """The number of sizes outside the stream for training. Detection has as many others."""
    training_iterations: int = 600
    training_seconds: float = 45
    compile_seconds: float = 150
    overrides: tuple[str, ...] = ()
    """Settings, as `--set` takes them."""

    def generate_sizes(self) -> tuple[list[ImageSize], list[ImageSize]]:
        """Return the size of each image of the stream, and the new sizes."""
        rng = random.Random(0)
        candidates = [size for short in range(250, 500) for size in ((short, 500), (500, short))]
        candidates = [size for size in candidates if size not in COMMON_SIZES]
        sampled = rng.sample(candidates, self.rare_size_count + 2 * self.new_size_count)
        stream = []
        for size, frequency in COMMON_SIZES.items():
            stream += [size] * max(int(frequency * self.stream_length), 1)
        stream += [
            sampled[i % self.rare_size_count] for i in range(self.stream_length - len(stream))
        ]
        rng.shuffle(stream)
        return stream, sampled[self.rare_size_count :]


DRY_RUN_PLAN = Plan(
    stream_length=6,
    rare_size_count=1,
    new_size_count=2,
    training_iterations=4,
    compile_seconds=90,
    overrides=(
        *("TRAIN.SCALES", "[96]", "TRAIN.BATCH_SIZE", "16"),
        *("TEST.SCALES", "[96]", "TEST.RPN_POST_NMS_TOP_N", "30"),
    ),
)


@dataclass
class Job:
    """One worker's parameters, which it receives as JSON in its only argument."""

    is_dry_run: bool
    tuned_size_count: int
    """The number of sizes for which torchvision uses cudnn.benchmark."""
    data_directory: str
    model_directory: str
    weights_path: str
    precision: str
    ready_deadline: float
    """The `time.monotonic` value by which the worker must be ready."""
    results_path: str = ""

    @classmethod
    def parse_command_line(cls) -> "Job":
        """Return the job of this worker process."""
        return cls(**json.loads(sys.argv[1]))

    @property
    def plan(self) -> Plan:
        """The amount of work."""
        return DRY_RUN_PLAN if self.is_dry_run else Plan()

    def record_result(self, key: str, value: Any) -> None:
        """Append a result immediately, so that it survives a later failure of the worker."""
        with open(self.results_path, "a") as file:
            file.write(json.dumps([key, value]) + "\n")

    def read_results(self) -> dict[str, Any]:
        """Return the results so far, ignoring a line that is still being written."""
        complete_lines = Path(self.results_path).read_text().split("\n")[:-1]
        return dict(map(json.loads, complete_lines))
