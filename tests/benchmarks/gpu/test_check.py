"""The GPU check, as a dry run on the CPU."""

import importlib.util
import time

import pytest

from benchmarks.gpu.check import make_demo_rows
from benchmarks.results import MISSED, NOT_JUDGED, PASSED, SKIPPED, read_results

from support.paths import REPOSITORY_ROOT


@pytest.mark.skipif(
    importlib.util.find_spec("torchvision") is not None,
    reason="torch.compile takes minutes on a CPU",
)
@pytest.mark.usefixtures("trained_weights")  # Otherwise each process would compile the kernels.
def test_dry_run_fills_table_and_judges_no_target(run_benchmark, tmp_path):
    model_options = "--models", REPOSITORY_ROOT / "models/demo", "--nets", "tiny"
    result = run_benchmark(
        "gpu-check", "--dry-run", "--output", "logs", "--precisions", "bf16", *model_options
    )
    assert result.stdout.endswith((tmp_path / "logs/table.txt").read_text())
    rows = {row.check: row for row in read_results(tmp_path / "logs")}
    assert rows.pop("compute-sanitizer").status in (NOT_JUDGED, SKIPPED)
    assert {check: row.status for check, row in rows.items()} == {
        "doctor": PASSED,
        "GPU tests": NOT_JUDGED,
        "demo fp32": NOT_JUDGED,
        "demo bf16": NOT_JUDGED,
        "measured on": "",
        "tiny weights": PASSED,
        "tiny bf16 detect": SKIPPED,
        "tiny bf16 train": SKIPPED,
        "tiny bf16 memory": NOT_JUDGED,
        "tiny bf16 new size": NOT_JUDGED,
    }
    assert result.returncode == 0
    assert rows["demo bf16"].result.startswith("mAP 0.")
    assert float(rows["tiny bf16 train"].result.removesuffix(" ms")) > 0
    assert "30 RoIs" in rows["tiny bf16 detect"].note


@pytest.mark.parametrize(
    ("fp32_mean_ap", "bf16_mean_ap", "expected"),
    [(0.99, 0.98, [PASSED, PASSED]), (0.99, 0.96, [PASSED, MISSED]), (0.0, 0.0, [MISSED, PASSED])],
)
def test_make_demo_rows_requires_learning_and_agreement(
    start_python, fp32_mean_ap, bf16_mean_ap, expected
):
    demos = {
        "fp32": start_python(f"print('Mean AP = {fp32_mean_ap}')"),
        "bf16": start_python(f"print('Mean AP = {bf16_mean_ap}')"),
    }
    rows = make_demo_rows(demos, time.monotonic() + 60, is_dry_run=False)
    assert [row.status for row in rows] == expected
